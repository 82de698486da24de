"""Writing a file of pairs again, with hard negatives."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import PositiveInt

from project import folders, terminal
from project.data.pairs import PAIR_FORMATS
from project.data.rows import Item, Pair
from project.data.settings import AbsolutePath, ReadSettings
from project.data.sources import open_source
from project.data.splits import read_train
from project.data.writing import check_writable, write_pairs
from project.errors import UserError
from project.runs.reading import list_skipped, tell_skipped
from project.runs.summary import shown
from project.runs.using import ModelCommand, check_output


class MineConfig(ModelCommand):
    data: ReadSettings
    output: AbsolutePath
    negatives: PositiveInt
    margin: float | None


def mine(config: MineConfig) -> None:
    check_output(config.output, ".jsonl", config.data.paths)
    split = read_train(config.data, PAIR_FORMATS)
    for pair in split.rows:
        check_writable(pair)
    mined = _search(config, split.rows)

    def pairs() -> Iterator[Pair]:
        for pair, found in zip(split.rows, mined, strict=True):
            yield replace(pair, negatives=(*pair.negatives, *(Item(x.parts, pair.positive.instruction) for x in found)))

    count, added = write_pairs(pairs(), config.output), sum(map(len, mined))
    terminal.say(f"Wrote {count} pairs to {shown(config.output)}, with {added} new negatives.")
    if short := sum(len(found) < config.negatives for found in mined):
        terminal.say(
            f"{short} row(s) got fewer than {config.negatives}, for lack of wrong documents"
            + (". " if config.margin is None else " below the margin. margin=null takes any. ")
            + "They train as they are."
        )
    if split.skipped:
        listing = config.output.with_suffix(".skipped.json")
        folders.write_json(listing, {"rows": list_skipped(split.skipped)})
        terminal.warn(f"{tell_skipped(split.skipped)} {shown(listing)} lists them all.")
    terminal.say("\nNext:", style="bold")
    terminal.say(f"  {shlex.join(_next_command(config))}")


def _search(config: MineConfig, pairs: Sequence[Pair]) -> list[list[Item]]:
    readout = config.choice.manifest.readout
    assert readout
    with config.loaded(pairs, "data.chunk_size") as backbone:
        from project.models.embedder import check_finite
        from project.models.hardware import count_workers
        from project.models.inputs import INFERENCE_CHUNK
        from project.tasks.embedding.mining import hard_negatives
        from project.tasks.embedding.retrieval import Retrieval
        from project.tasks.embedding.scoring import embed_retrieval

        retrieval, size = Retrieval.of(pairs), config.data.chunk_size or INFERENCE_CHUNK
        if len(retrieval.documents) < 2:
            raise UserError("The pairs have one document between them, so there is no wrong one to find. Add rows.")
        workers = count_workers(config.data.workers, backbone.device)
        queries, documents = map(check_finite, embed_retrieval(backbone, readout, retrieval, size, workers, "Encoding"))
    with terminal.progress("Searching", None):
        found = hard_negatives(queries, documents, pairs, retrieval, config.negatives, config.margin)
    return [[retrieval.documents[place] for place in places] for places in found]


def _next_command(config: MineConfig) -> list[str]:
    """The source's own held-out splits go on serving, where it has them."""
    choice, data = config.choice, config.data
    model = f"model={shown(choice.weights)}" if choice.weights else f"model={choice.source.path}"
    command = ["python", "-m", "project.train", model, f"data.path={shown(config.output)}"]
    if data.path and data.path.is_absolute() and not (data.columns or data.image_root):
        source = open_source(data.path, data.subset)
        command += [f"data.{split}={shown(source.path)}" for split in ("val", "test") if source.find(split)]
    return command
