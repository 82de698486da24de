"""Questions, and the formats that they come in."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from project.data.cells import Album, as_list, as_text, interleave, is_absent
from project.data.formats import Format
from project.data.rows import Item, digest_of
from project.data.tables import Record
from project.errors import UserError

FACT_COLUMNS = ("visual_fact", "visual_facts", "visual_fact_hint", "visual_fact_deplot")
BOX_COLUMNS = ("evidence_bbox", "bbox")
_SHARED_COLUMNS = ("image", "images", "hint", "teacher_prompt", *FACT_COLUMNS, *BOX_COLUMNS, "bbox_format")
_SWIFT_IMAGE = re.compile("<image>")


@dataclass(frozen=True, slots=True)
class Question:
    prompt: Item
    answers: tuple[str, ...] = ()
    """Any of these is right. There may be none."""
    teacher_prompt: Item | None = None
    cells: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The row's other columns, from which privileged context is made, with the first answer under `answer`."""
    origin: str = field(default="", compare=False)

    @property
    def items(self) -> tuple[Item, ...]:
        return (self.prompt,)

    @property
    def digest(self) -> str:
        return digest_of([self.prompt.digest, self.answers])


def question_formats(context_columns: Iterable[str] = ()) -> tuple[Format[Question], ...]:
    """`context_columns` are further columns that the run reads."""
    shared = (*_SHARED_COLUMNS, *(name for name in context_columns if name not in (*_SHARED_COLUMNS, "answer")))
    return (
        Format("our own", ("prompt",), ("prompt", "answer", *shared), _own),
        Format("ChartQA's", ("query",), ("query", "label", *shared), _chartqa),
        Format("ms-swift's", ("messages",), ("messages", "answer", *shared), _swift),
    )


def _own(record: Record, album: Album, origin: str) -> Question:
    return _question(record, album, origin, "prompt", record["prompt"], record.get("answer"))


def _chartqa(record: Record, album: Album, origin: str) -> Question:
    return _question(record, album, origin, "query", record["query"], record.get("label"))


def _swift(record: Record, album: Album, origin: str) -> Question:
    turns = as_list(record["messages"])
    roles = [turn.get("role") if isinstance(turn, dict) else None for turn in turns]
    if roles not in (["user"], ["user", "assistant"]):
        raise UserError(
            f"the roles of its messages are {roles}. A question is one user turn, which an assistant turn with the "
            "answer may follow: put any system text or history in the user's turn."
        )
    answer = record.get("answer")
    if is_absent(answer) and len(turns) == 2:
        answer = turns[1].get("content")
    return _question(record, album, origin, "messages", turns[0].get("content"), answer, _SWIFT_IMAGE)


def _question(
    record: Record, album: Album, origin: str, column: str, text: Any, answer: Any, mark: re.Pattern[str] | None = None
) -> Question:
    pictures = [picture for name in ("image", "images") for picture in album.pictures(record.get(name), name)]
    prompt = interleave(as_text(text, column), pictures, mark, column)
    if not prompt.parts:
        raise UserError(f"it has neither {column} nor image. Fill one in, or remove the row.")
    spelled = (re.sub(r"(?i)^\s*answer:", "", as_text(each, "answer")).strip() for each in as_list(answer))
    answers = tuple(filter(None, spelled))
    own = as_text(record.get("teacher_prompt"), "teacher_prompt")
    cells = {name: cell for name, cell in record.items() if name not in ("image", "images") and not is_absent(cell)}
    cells["answer"] = answers[0] if answers else None
    return Question(prompt, answers, interleave(own, pictures, mark, "teacher_prompt") if own else None, cells, origin)
