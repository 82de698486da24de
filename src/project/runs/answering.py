"""Answering a file of questions."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import InstanceOf, PositiveInt

from project import folders, terminal
from project.data.cells import column_name
from project.data.entries import read_prompts
from project.data.settings import InputSettings
from project.errors import UserError
from project.models.choice import Choice
from project.models.settings import DtypeName
from project.runs import quiet
from project.tasks.opsd.answers import extract

_ADDED = ("completion", "prediction")


class GenerateConfig(InputSettings):
    choice: InstanceOf[Choice]
    output: Path
    max_new_tokens: PositiveInt | None
    dtype: DtypeName | None


def answer_file(config: GenerateConfig) -> int:
    """Writes each input row with its answer, in order, and returns how many there were."""
    if config.output.suffix != ".jsonl" or config.output.resolve() == config.input.resolve():
        raise UserError(f"output is {config.output}. It must be a .jsonl file other than the input.")
    entries = read_prompts(config)
    if taken := [name for name in {name for entry in entries for name in entry.record} if column_name(name) in _ADDED]:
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
    completions = answer(backbone, [entry.item for entry in entries], limit)
    rows = (
        entry.record | dict(zip(_ADDED, (each.text, extract(each.text)), strict=True))
        for entry, each in zip(entries, completions, strict=True)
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
