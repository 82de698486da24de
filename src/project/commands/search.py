"""Finding each query's best documents, by scoring every one."""

import gc
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from project.commands import search_output
from project.commands.encode import PASSES_A_PART, EncodingCommand
from project.commands.model_command import SkipReport, check_output
from project.commands.ranks import from_all_ranks, run_on_ranks
from project.commands.reranking import RerankingCommand
from project.core import terminal
from project.core.errors import UserError
from project.data.cells import as_text
from project.data.corpus import read_corpus, read_queries
from project.data.formats.entries import Entry, top_level_keys
from project.data.images import IMAGE_SUFFIX, ImageRef
from project.data.problems import BadRow, OnError
from project.data.rows import Item
from project.data.settings import AbsolutePath, Columns, InputSettings
from project.data.splits import Split
from project.runs.summary import shown
from project.training.reading import refuse_images, tell_skipped

if TYPE_CHECKING:
    from project.commands.search_corpus import Documents, StoredVectors

MOST_ON_A_PAGE = 2500
"""Results, each of which may carry a picture of 100 kB."""


class SearchConfig(EncodingCommand, RerankingCommand):
    corpus: AbsolutePath
    query: str | None
    queries: AbsolutePath | None
    top_k: PositiveInt
    output: AbsolutePath | None
    image_root: AbsolutePath | None
    columns: Columns
    query_columns: Columns
    on_error: OnError
    fetch_urls: bool

    @model_validator(mode="after")
    def _asks_one_way(self) -> Self:
        if (self.query is None) == (self.queries is None):
            raise ValueError("Give either query=TEXT, or queries=FILE for many.")
        if self.query_columns and not self.queries:
            raise ValueError("query_columns is for queries=FILE. Remove it.")
        if self.output and self.output.suffix not in search_output.SUFFIXES:
            raise ValueError(f"output is {self.output}. It must be a .trec, .jsonl or .html file.")
        return self

    @property
    def inputs(self) -> list[Path]:
        return [path for path in (self.corpus, self.queries) if path]

    def reading(self, path: Path, columns: dict[str, str]) -> InputSettings:
        shared = self.model_dump(include={"image_root", "on_error", "fetch_urls"})
        return InputSettings(input=path, columns=columns, **shared)


def search(config: SearchConfig) -> None:
    if config.output:
        check_output(config.output, config.output.suffix, config.inputs)
    run_on_ranks(_search, config)


def _search(config: SearchConfig) -> None:
    report = config.output and SkipReport(config.output, config.on_error, config.inputs)
    with top_level_keys():
        asked = config.usable(_read_queries(config), config.on_error)
        corpus, skipped = _open_corpus(config)
    queries, skipped, k = asked.rows, [*asked.skipped, *skipped], min(config.top_k, len(corpus.ids))
    if report:
        report.leave_out(skipped)
    elif skipped:
        terminal.warn(tell_skipped(skipped))
    by_id = _sorted_by_id(corpus.ids, config.corpus)
    _check_fits_output(config.output, queries, corpus.ids, k)
    if not config.spec.manifest.model_profile.vision_tower:
        refuse_images(queries, config.spec.source.path)
    orders, scores = _retrieve(config, queries, corpus, by_id, k)
    from project.tasks import parallel

    found, documents = np.unique(by_id[orders]).tolist(), {}
    if config.reranker:
        documents = corpus.entries_at(found)
        scores = _rerank(config, queries, documents, by_id[orders])
        best = np.lexsort((orders, scores))[:, ::-1]
        orders, scores = (np.take_along_axis(each, best, 1) for each in (orders, scores))
    if not parallel.is_first():
        return
    if not (documents or (config.output and config.output.suffix != ".html")):
        try:
            documents = corpus.entries_at(found)
        except UserError as error:
            terminal.warn(f"Only the results' ids can be shown. {error}")
    results = search_output.Results(queries, by_id[orders], scores, corpus.ids, documents)
    if config.output and report:
        search_output.write(results, config.output, _facts(config, len(by_id)))
        report.write()
        terminal.say(
            f"Wrote the best {k} of {len(by_id)} documents for {len(queries)} queries to {shown(config.output)}."
        )
    else:
        search_output.show(results)


def _facts(config: SearchConfig, count: int) -> dict[str, str]:
    model = shown(config.spec.weights) if config.spec.weights else config.spec.source.path
    facts = {"Corpus": f"{shown(config.corpus)}, {count:,} documents", "Model": model}
    return facts | ({"Reranker": config.reranker} if config.reranker else {})


def _read_queries(config: SearchConfig) -> Split[Entry]:
    if not config.queries:
        return Split([Entry({}, _typed(config.query or ""), "query=", id="1")], [])
    return read_queries(config.reading(config.queries, config.query_columns), "query_columns")


def _typed(query: str) -> Item:
    if not (text := as_text(query, "query")):
        raise UserError("query is empty. Give it a text to search for.")
    is_picture, file = re.search(f"(?i){IMAGE_SUFFIX}$", query), os.path.expanduser(query)  # noqa: PTH111
    if not (re.search(r"\.\w{2,7}$", query) and os.path.isfile(file)):  # noqa: PTH113 (a text may be too long for a path)
        if is_picture:
            terminal.warn(
                f"There is no file {query}, so that is searched for as a text. For a picture, correct the path."
            )
        return Item.of(text)
    if not is_picture:
        raise UserError(f"query names the file {query}, and takes a text or a picture. For a file, use queries=.")
    return Item.of(ImageRef.of(Path(file).absolute()))


def _open_corpus(config: SearchConfig) -> tuple["Documents | StoredVectors", Sequence[BadRow]]:
    from project.commands.search_corpus import Documents, StoredVectors
    from project.data.files.vector_files import VectorFile

    settings = config.reading(config.corpus, config.columns)
    if file := VectorFile.find(config.corpus):
        typed = config.model_dump(include={"dimensions", "token_pooling"}, exclude_none=True)
        return StoredVectors(file, settings, config.fingerprint("document") | typed), ()
    split = config.usable(read_corpus(settings), config.on_error)
    return Documents(split.rows, config.dimensions), split.skipped


def _sorted_by_id(ids: Any, corpus: Path) -> np.ndarray:
    """The documents' places, in the order of their ids' bytes, which is how trec_eval compares them."""
    import pyarrow.compute as pc

    places = pc.sort_indices(ids)
    ordered = ids.take(places)
    if len(repeated := ordered[1:].filter(pc.equal(ordered[1:], ordered[:-1]))):
        raise UserError(
            f'{corpus} has {len(repeated)} repeated id(s), such as "{repeated[0]}". Give each document its own, or '
            "name another column with columns.id."
        )
    return places.to_numpy().view(np.int64)


def _check_fits_output(output: Path | None, queries: Sequence[Entry], ids: Any, k: int) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc

    suffix = output and output.suffix
    if suffix == ".html" and len(queries) * k > MOST_ON_A_PAGE:
        raise UserError(
            f"{len(queries)} queries with {k} results each are too many for a page, which holds {MOST_ON_A_PAGE}. "
            "Lower top_k, give fewer queries, or write a .jsonl file."
        )
    for each in (pa.array([query.id for query in queries]), ids) if suffix == ".trec" else ():
        if len(spaced := each.filter(pc.match_substring_regex(each, r"^$|[\s\v\pZ]"))):
            raise UserError(
                f'{len(spaced)} id(s), such as "{spaced[0]}", have white space, which separates the columns of a TREC '
                "run. Write a .jsonl file, or change those ids."
            )


def _retrieve(
    config: SearchConfig, queries: Sequence[Entry], corpus: "Documents | StoredVectors", by_id: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's best documents, as places in `by_id`, and their scores."""
    orders = np.empty(len(by_id), np.uint32)
    orders[by_id] = np.arange(len(by_id), dtype=np.uint32)
    with config.loaded(corpus.entries, "chunk_size") as backbone:
        from project.models.vectors import joined
        from project.tasks import parallel
        from project.tasks.retrieval.encoding import parts_of
        from project.tasks.retrieval.top_k import TopK

        encode = config.encoder(backbone, corpus.dimensions)
        parts = parts_of(len(queries), config.chunk_size * PASSES_A_PART)
        with terminal.progress("Encoding the queries", sum(map(len, parts[parallel.share()]))) as advance:
            asked = from_all_ranks(list(encode(queries, "query", parts[parallel.share()], advance)))
        best = TopK(joined(asked), k, backbone.device)
        with terminal.progress("Searching", len(by_id)) as advance:
            for places, vectors in corpus.blocks(encode, lambda count: advance(count * parallel.count())):
                best.add(vectors, orders[places.start : places.stop])
    return best.result()


def _rerank(
    config: SearchConfig, queries: Sequence[Entry], documents: Mapping[int, Entry], places: np.ndarray
) -> np.ndarray:
    """The reranker's logit for each of `places`, which has a row for each query."""
    from project.tasks import parallel

    with top_level_keys():
        rows = config.usable(Split(list(documents.values())), "stop").rows  # stored vectors' rows are unchecked so far
    asked = [query.item for query in queries]
    pairs = [(query, documents[place].item) for query, row in zip(asked, places.tolist(), strict=True) for place in row]
    gc.collect()  # the retriever's hooks refer to it, and would keep it on the device
    with config.reranking(rows, config.chunk_size) as score:
        assert score
        logits = from_all_ranks(score(pairs[parallel.share()]).tolist())
    return np.array(logits, np.float32).reshape(places.shape)
