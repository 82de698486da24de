"""Merging fully tuned weights, tensor by tensor, on their differences from the base."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from project.errors import UserError
from project.folders import TRAINED_WEIGHTS
from project.merging.files import TensorFile
from project.merging.report import MergeReport, Trace, summarise
from project.merging.strategies import Strategy

CHUNK = 1 << 20
"""Elements of each update that are held in fp64 at once."""


def merge_full(inputs: Sequence[Path], output: Path, strategy: Strategy, weights: Tensor, base: Path) -> MergeReport:
    """Writes the merged weights into the folder `output`."""
    files = [TensorFile(folder / TRAINED_WEIGHTS) for folder in inputs]
    origin = TensorFile(base / TRAINED_WEIGHTS)
    if not files[0].shapes:
        raise UserError(f"{files[0].path} holds no tensors. Restore it from a copy, or leave it out.")
    for file in (*files[1:], origin):
        _check_same_tensors(files[0], file)
    tensors, traces = {}, {}
    for name in files[0].shapes:
        tuned = [file.read(name) for file in files]
        tensors[name], traces[name] = _merge_tensor(tuned, origin.read(name), strategy, weights)
    save_file(tensors, output / TRAINED_WEIGHTS, metadata={"format": "pt"})
    return summarise(traces, weights, rank=None)


def _merge_tensor(tuned: Sequence[Tensor], base: Tensor, strategy: Strategy, weights: Tensor) -> tuple[Tensor, Trace]:
    start = base.float().flatten()
    updates = torch.stack([tensor.flatten() for tensor in tuned]).float().sub_(start)
    gram = torch.zeros(len(tuned), len(tuned), dtype=torch.float64)
    for chunk in updates.split(CHUNK, dim=1):
        precise = chunk.double()
        gram += precise @ precise.T
    coefficients = strategy(gram, weights)
    merged = start + coefficients.float() @ updates
    return merged.reshape(base.shape).to(tuned[0].dtype), Trace(gram, coefficients)


def _check_same_tensors(first: TensorFile, other: TensorFile) -> None:
    if different := set(first.shapes.items()) ^ set(other.shapes.items()):
        raise UserError(
            f"{other.path} and {first.path} don't hold the same tensors: {min(different)[0]} is missing from one, or "
            "has another shape. Merge only checkpoints that tuned the same parameters of one base model."
        )
