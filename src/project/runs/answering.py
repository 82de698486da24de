"""Answering a file of questions."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import InstanceOf, PositiveInt

from project import folders, terminal
from project.data.formats import read_rows
from project.data.questions import question_formats
from project.data.tables import read_records
from project.errors import UserError
from project.models.choice import Choice
from project.models.settings import DtypeName
from project.runs import quiet
from project.settings import Settings
from project.tasks.opsd.answers import extract

_ADDED = ("completion", "prediction")


class GenerateConfig(Settings):
    choice: InstanceOf[Choice]
    input: Path
    output: Path
    image_root: Path | None
    max_new_tokens: PositiveInt | None
    dtype: DtypeName | None


def answer_file(config: GenerateConfig) -> int:
    """Writes each input row with its answer, in order, and returns how many there were."""
    if config.output.suffix != ".jsonl" or config.output.resolve() == config.input.resolve():
        raise UserError(f"output is {config.output}. It must be a .jsonl file other than the input.")
    questions = read_rows(config.input, question_formats(), config.image_root)
    records: list[Any] = [record for _, record in read_records(config.input)]
    if taken := [name for name in _ADDED if any(name in record for record in records)]:
        raise UserError(f"{config.input} has a column {taken[0]}, which the answers would replace. Rename it.")
    manifest = config.choice.manifest
    assert manifest.max_new_tokens
    config.output.parent.mkdir(parents=True, exist_ok=True)

    with terminal.progress("Loading the model", None):
        from project.models.generator import answer
        from project.models.loading import load_backbone

        quiet.silence_libraries()
        backbone = load_backbone(config.choice, None, config.dtype)
    limit = config.max_new_tokens or manifest.max_new_tokens
    completions = answer(backbone, [question.prompt for question in questions], limit)
    rows = (
        record | dict(zip(_ADDED, (each.text, extract(each.text)), strict=True))
        for record, each in zip(records, completions, strict=True)
    )
    folders.write_text(
        config.output, "".join(json.dumps(row, ensure_ascii=False, default=_json) + "\n" for row in rows)
    )
    if backbone.cut:
        terminal.warn(
            f"The text of {len(backbone.cut)} question(s) was cut to fit {manifest.collator.max_length} tokens."
        )
    if unfinished := sum(not each.stopped for each in completions):
        terminal.warn(f"{unfinished} answer(s) were cut off at {limit} tokens. Raise max_new_tokens.")
    return len(completions)


def _json(value: Any) -> Any:
    """An embedded image's bytes have no place in JSON."""
    return float(value) if isinstance(value, Decimal) else None if isinstance(value, bytes) else str(value)
