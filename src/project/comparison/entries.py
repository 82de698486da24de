"""From `inputs` to the models that are compared. Nothing here loads one."""

import glob
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from project.core import folders, terminal
from project.core.errors import UserError
from project.runs.provenance import PROVENANCE, Provenance, RunOrigin
from project.runs.result import RESULT, Result
from project.runs.state import State
from project.runs.summary import shown

Model = Literal["chosen", "merged", "best", "last", "base", "picked"]
_IN_A_RUN = {"model": "chosen", "merged": "merged", "checkpoints/last": "last"}


@dataclass(frozen=True)
class Entry:
    """One model of a run or of a scored merge; or any other model, which has no provenance."""

    path: Path
    """A folder, or a name on the Hub."""
    model: str = "chosen"
    label: str | None = None
    provenance: Provenance | None = None
    result: Result | None = None

    @property
    def runs(self) -> tuple[RunOrigin, ...]:
        return self.provenance.runs if self.provenance else ()

    @property
    def seeds(self) -> frozenset[int | str]:
        """A model that has none stands for a repeat of its own."""
        if self.model == "base":
            return frozenset()
        return frozenset([run.settings["seed"] for run in self.runs] or [str(self.path)])

    @property
    def stored_as(self) -> str:
        """Its name in `result.json`."""
        return self.result.chosen if self.result and self.model in ("chosen", "picked") else self.model

    @property
    def weights(self) -> Path:
        """What `model=` takes. For `base`, a model that was tuned from it."""
        if not self.result or self.model == "base":
            return self.path
        if folders.is_run(self.path):
            places = {"merged": "merged", "best": self.result.best, "last": "checkpoints/last"}
            return self.path / places.get(self.model, "model")
        if self.model != "best":
            return self.path
        best = Path(self.result.best)
        for run in self.runs:
            if best.is_relative_to(run.folder) and best.exists() and run.was_extended_since():
                raise UserError(
                    f"The run in {run.folder} was extended after the merge in {self.path}, so the model that was its "
                    "best input is gone. Merge again, or name the run itself."
                )
        return best

    def __str__(self) -> str:
        return shown(self.path) + f":{self.stored_as}" * bool(self.result or self.model == "base")


def find_entries(inputs: Sequence[str], models: Sequence[str]) -> list[Entry]:
    """Each input is `[NAME=]PATH[:MODEL]`. It gives those of `models` that it has, unless it names its own."""
    entries, unused = list[Entry](), dict.fromkeys(models)
    for given in inputs:
        label, pattern, own = _parts(given)
        for path in _matches(pattern):
            sources, implied = _sources(path)
            wanted = [named] if (named := own or implied) else models
            found = {model: _of(sources, model) for model in wanted}
            if not any(found.values()):
                has = [model for model in get_args(Model) if _of(sources, model)]
                raise UserError(f"{path} has no model {' or '.join(wanted)}. Choose among {', '.join(has)}.")
            entries += [replace(entry, label=label) for each in found.values() for entry in each]
            unused = {model: None for model in unused if not found.get(model) and len(models) > 1}
    if unused:
        raise UserError(f"models has {next(iter(unused))}, and no input gives such a model. Remove it.")
    return entries


def _parts(given: str) -> tuple[str | None, str, str | None]:
    """A path that exists is never split, whatever it holds."""
    path, colon, model = given.rpartition(":")
    splits = [(given, None), *([(path, model)] if colon and model in get_args(Model) else [])]
    for text, own in splits:
        for cut in (-1, *(place for place, letter in enumerate(text) if letter == "=")):
            if _found(text[cut + 1 :]):
                return text[: max(cut, 0)].strip() or None, text[cut + 1 :], own
    text, own = splits[-1]
    label, _, path = text.rpartition("=")
    return label.strip() or None, path.strip(), own


def _found(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.lexists(pattern):
        return [Path(pattern)]
    names = glob.glob(glob.escape(pattern).replace("[*]", "*")) if "*" in pattern else []  # noqa: PTH207
    return sorted(path for path in map(Path, names) if path.is_dir())


def _matches(pattern: str) -> list[Path]:
    if found := _found(pattern):
        return found
    path = Path(pattern)
    if len(path.parts) != 2 or set(pattern) & set("*:") or path.parent.exists():
        raise UserError(
            f"inputs has {pattern!r}, and there is no such folder. Write each as PATH, NAME=PATH or PATH:MODEL, where "
            f"MODEL is one of {', '.join(get_args(Model))}. List several as 'inputs=[A,B]'."
        )
    return [path]  # a name on the Hub


def _sources(path: Path) -> tuple[list[Entry], str | None]:
    """The runs and merges that a path stands for, and the model that it names if it lies in a run."""
    if path.is_file():
        raise UserError(f"{path} is a file. Name the folder of a run, a sweep, a merge or a model.")
    if _is_scored(path) or not path.exists():
        return [_read(path) if path.exists() else Entry(path)], None
    if (run := folders.run_around(path)) and _has_finished(run):
        inner = path.resolve().relative_to(run).as_posix()
        if model := (_IN_A_RUN | {Result.read(run).best: "best"}).get(inner):
            return [_read(run)], model
    is_sweep = (path / "sweep.json").is_file()
    children = sorted(filter(folders.is_run if is_sweep else _is_scored, path.iterdir()), key=_in_job_order)
    if not (is_sweep or children):
        return [Entry(path.absolute())], None
    finished = [child for child in children if _has_finished(child)]
    if not finished:
        raise UserError(f"No run in {path} has finished. Carry them on with resume=auto.")
    if unfinished := [child.name for child in children if child not in finished]:
        terminal.warn(f"In {shown(path)}, these runs have not finished, and are left out: {', '.join(unfinished)}.")
    return list(map(_read, finished)), None


def _in_job_order(folder: Path) -> tuple[float, str]:
    return int(folder.name) if folder.name.isdecimal() else math.inf, folder.name


def _is_scored(folder: Path) -> bool:
    return folders.is_run(folder) or all((folder / name).is_file() for name in (PROVENANCE, RESULT))


def _has_finished(folder: Path) -> bool:
    return not folders.is_run(folder) or bool((state := State.read(folder)) and state.finished)


def _read(folder: Path) -> Entry:
    if not _has_finished(folder):
        raise UserError(
            f"The run in {folder} has not finished, so it has no scores. Carry it on with resume={folder}, or name "
            "one of its checkpoints and add data.path."
        )
    return Entry(folder.resolve(), provenance=Provenance.read(folder), result=Result.read(folder))


def _of(sources: Sequence[Entry], model: str) -> list[Entry]:
    if model == "picked" and len(sources) > 1 and all(folders.is_run(each.path) for each in sources):
        return [_picked(sources)]
    return [replace(source, model=name) for source in sources for name in _names(source, model)]


def _names(source: Entry, model: str) -> Iterator[str]:
    if not source.result:
        yield from ["base" if model == "base" else "chosen"] if model != "picked" else []
    elif model == "chosen":
        yield "chosen" if folders.is_run(source.path) else "merged"
    elif model in source.result.scores:
        yield model
    elif model == "picked" and len(source.runs) > 1:
        yield "best"


def _picked(jobs: Sequence[Entry]) -> Entry:
    """The job with the best validation score. All of them took part, so it has all their seeds."""
    results = [job.result for job in jobs if job.result]
    if len({(result.metric, result.higher_is_better) for result in results}) > 1:
        raise UserError(f"The runs in {jobs[0].path.parent} are ranked by different metrics, so none can be picked.")
    runs = tuple(run for job in jobs for run in job.runs)
    if len({run.split_digest("val") for run in runs} - {None}) > 1:
        terminal.warn(
            f"The runs in {shown(jobs[0].path.parent)} were validated on different rows, so picked says little."
        )
    merits = [each.validation_score * (1 if each.higher_is_better else -1) for each in results]
    best = jobs[max(range(len(jobs)), key=lambda at: -math.inf if math.isnan(merits[at]) else merits[at])]
    return replace(best, model="picked", provenance=Provenance(runs=runs))
