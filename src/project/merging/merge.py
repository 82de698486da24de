"""Merging checkpoint folders into a new one."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from project import folders
from project.errors import UserError
from project.merging.full import merge_full
from project.merging.lora import merge_adapters
from project.merging.report import MergeReport
from project.merging.settings import StrategySettings, check_weights
from project.merging.strategies import Strategy, linear, slerp

__all__ = ["RECORD", "MergeReport", "merge"]

RECORD = "merge.json"
"""Says how the weights beside it were merged."""


def merge(
    inputs: Sequence[Path],
    output: Path,
    strategy: StrategySettings,
    *,
    weights: Sequence[float] | None = None,
    rank: int | None = None,
    base: Path | None = None,
) -> MergeReport:
    """Merges `inputs`, best first, into the folder `output`, all or nothing.

    The inputs are all LoRA adapters or all full weights. Full weights need `base`, a folder with the same tensors as
    they were before tuning; adapters don't read it. `rank` caps the rank of an adapter, which by default is exact.
    """
    combine = _strategy(strategy)
    full = _are_full_weights(inputs)
    shares = _shares(weights, len(inputs))
    _check_rank(rank, full)
    if full and base is None:
        raise UserError(
            f"{inputs[0]} holds full weights, which are merged on their differences from the untuned ones. "
            f"Pass base, a folder with the untuned {folders.TRAINED_WEIGHTS}."
        )
    output = output.resolve()
    _check_output(output, [*inputs, base] if base else inputs)
    _check_manifests(inputs)

    with folders.writing(output) as draft:
        if full and base:
            report = merge_full(inputs, draft, combine, shares, base)
        else:
            report = merge_adapters(inputs, draft, combine, shares, rank)
        if (inputs[0] / folders.MANIFEST).is_file():
            shutil.copyfile(inputs[0] / folders.MANIFEST, draft / folders.MANIFEST)
        names = [_portable(folder, output.parent) for folder in inputs]
        folders.write_json(draft / RECORD, {"strategy": strategy.name, "inputs": names, **asdict(report)})
    return report


def _strategy(settings: StrategySettings) -> Strategy:
    match settings.name:
        case "slerp":
            return slerp
        case "linear":
            return linear
        case "none":
            raise UserError("The strategy none merges nothing. Use merge=slerp or merge=linear.")


def _are_full_weights(inputs: Sequence[Path]) -> bool:
    if not inputs:
        raise UserError("There is nothing to merge. Name at least one checkpoint folder.")
    adapters = [folder for folder in inputs if (folder / folders.ADAPTER_CONFIG).is_file()]
    others = [folder for folder in inputs if folder not in adapters]
    for folder in others:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name a checkpoint's folder.")
        if not (folder / folders.TRAINED_WEIGHTS).is_file():
            raise UserError(
                f"{folder} has no {folders.ADAPTER_CONFIG} or {folders.TRAINED_WEIGHTS}. Name a checkpoint's folder."
            )
    if adapters and others:
        raise UserError(f"{adapters[0]} is an adapter, but {others[0]} holds full weights. Merge inputs of one kind.")
    return bool(others)


def _shares(weights: Sequence[float] | None, count: int) -> Tensor:
    weights = [1.0] * count if weights is None else weights
    if len(weights) != count:
        raise UserError(f"merge.weights has {len(weights)} values for {count} inputs. Give one weight for each input.")
    check_weights(weights)
    values = torch.tensor(weights, dtype=torch.float64)
    return values / values.sum()


def _check_rank(rank: int | None, full: bool) -> None:
    if rank is not None and full:
        raise UserError(f"merge.rank={rank} cuts an adapter's rank, but these are full weights. Set merge.rank=null.")
    if rank is not None and rank < 1:
        raise UserError(f"merge.rank={rank} is below 1. Raise it, or set merge.rank=null for the exact result.")


def _check_output(output: Path, sources: Sequence[Path]) -> None:
    for source in sources:
        if output.is_relative_to(source.resolve()) or source.resolve().is_relative_to(output):
            raise UserError(f"The output {output} overlaps the input {source}. Choose a folder apart from the inputs.")
    if output.exists() and not (output / RECORD).is_file() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not an earlier merge. Move it away, or choose another output.")


def _check_manifests(inputs: Sequence[Path]) -> None:
    paths = [path for folder in inputs if (path := folder / folders.MANIFEST).is_file()]
    manifests = [folders.read_json(path) for path in paths]
    for path, manifest in zip(paths, manifests, strict=True):
        if manifest != manifests[0]:
            keys = sorted(key for key in manifest | manifests[0] if manifest.get(key) != manifests[0].get(key))
            raise UserError(
                f"{path} differs from {paths[0]} in {', '.join(keys) or 'its keys'}, so the inputs are not used in "
                "the same way. Merge only checkpoints with the same manifest."
            )


def _portable(folder: Path, root: Path) -> str:
    """Relative to `root` when it is inside, so that a run's folder can move."""
    folder = folder.resolve()
    return (folder.relative_to(root) if folder.is_relative_to(root) else folder).as_posix()
