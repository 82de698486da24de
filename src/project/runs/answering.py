"""Answering a file of questions."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from project import folders, terminal
from project.data.formats import read_rows
from project.data.questions import question_formats
from project.data.settings import CollatorSettings
from project.data.tables import read_records
from project.errors import UserError
from project.models.settings import BackboneSettings, DtypeName, Manifest, Profile
from project.models.source import find_source
from project.runs import quiet
from project.settings import Settings
from project.tasks.opsd.answers import extract
from project.tasks.opsd.settings import OpsdSettings

_ADDED = ("completion", "prediction")


class GenerateConfig(Settings):
    model: Path | None
    input: Path
    output: Path
    image_root: Path | None
    max_new_tokens: PositiveInt | None
    dtype: DtypeName | None
    backbone: BackboneSettings
    model_profile: Profile
    collator: CollatorSettings


def answer_file(config: GenerateConfig) -> int:
    """Writes each input row with its answer, in order, and returns how many there were."""
    if config.output.suffix != ".jsonl" or config.output.resolve() == config.input.resolve():
        raise UserError(f"output is {config.output}. It must be a .jsonl file other than the input.")
    questions = read_rows(config.input, question_formats(), config.image_root)
    records: list[Any] = [record for _, record in read_records(config.input)]
    if taken := [name for name in _ADDED if any(name in record for record in records)]:
        raise UserError(f"{config.input} has a column {taken[0]}, which the answers would replace. Rename it.")
    folder = folders.find_model(config.model) if config.model else None
    manifest = Manifest.read(folder) if folder else _untuned(config)
    if manifest.max_new_tokens is None:
        raise UserError(f"{config.model} is an embedding model, and gives no answers. Name a run with task=opsd.")
    config.output.parent.mkdir(parents=True, exist_ok=True)

    with terminal.progress("Loading the model", None):
        from project.models.generator import answer
        from project.models.loading import load_backbone

        quiet.silence_libraries()
        backbone = load_backbone(manifest, folder, None, config.dtype)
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


def _untuned(config: GenerateConfig) -> Manifest:
    source = find_source(config.backbone.path, config.model_profile)
    return Manifest(
        task="opsd",
        base_model=source.path,
        revision=source.revision,
        dtype="bfloat16",  # or float32, where the hardware lacks it
        model_profile=config.model_profile,
        collator=config.collator,
        max_new_tokens=OpsdSettings().max_new_tokens,
    )


def _json(value: Any) -> Any:
    """An embedded image's bytes have no place in JSON."""
    return float(value) if isinstance(value, Decimal) else None if isinstance(value, bytes) else str(value)
