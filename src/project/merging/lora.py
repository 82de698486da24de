"""Merging LoRA adapters into one that stock peft loads."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from project.errors import UserError
from project.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from project.merging import lowrank
from project.merging.adapter import Adapter, read_adapter
from project.merging.layout import PREFIX, WRAPPED, Layout, bias_key, factor_keys, unwrapped
from project.merging.lora_config import check_compatible, merged_config
from project.merging.report import MergeReport, Trace, summarise
from project.merging.strategies import Strategy


@dataclass(frozen=True)
class MergedLayer:
    update: lowrank.LowRank
    layout: Layout
    dtype: torch.dtype
    trace: Trace


def merge_adapters(
    inputs: Sequence[Path], output: Path, strategy: Strategy, weights: Tensor, rank: int | None
) -> MergeReport:
    """Writes the merged adapter's two files into the folder `output`."""
    adapters = [read_adapter(folder) for folder in inputs]
    check_compatible([adapter.config for adapter in adapters])
    names = sorted({name for adapter in adapters for name in adapter.layers})
    layers = {name: _merge_layer(adapters, name, strategy, weights, rank) for name in names}
    modules, parameters = _ranks(layers, parameter=False), _ranks(layers, parameter=True)
    ranks = modules | parameters

    tensors = _saved_tensors(adapters, weights, names)
    for name, layer in layers.items():
        factors = layer.layout.pack(lowrank.with_rank(layer.update, ranks[unwrapped(name)]))
        for key, factor in zip(factor_keys(name, layer.layout.embedding), factors, strict=True):
            tensors[key] = factor.to(layer.dtype).contiguous()
        if adapters[0].config.option("lora_bias"):
            tensors[bias_key(name)] = _lora_bias(adapters, name, weights).to(layer.dtype)

    config = merged_config([adapter.config for adapter in adapters], modules, parameters)
    (output / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    save_file(tensors, output / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    return summarise({name: layer.trace for name, layer in layers.items()}, weights, max(ranks.values()))


def _merge_layer(
    adapters: Sequence[Adapter], name: str, strategy: Strategy, weights: Tensor, rank: int | None
) -> MergedLayer:
    holders = {i: adapter for i, adapter in enumerate(adapters) if name in adapter.layers}
    layouts = {adapter.config.folder: adapter.layers[name].layout for adapter in holders.values()}
    _check_alike(name, layouts)
    stored = {i: adapter.update(name) for i, adapter in holders.items()}
    zero = lowrank.with_rank(next(iter(stored.values()))[0], 0)
    updates = [stored[i][0] if i in stored else zero for i in range(len(adapters))]

    gram = lowrank.gram(updates)
    coefficients = strategy(gram, weights)
    exact = lowrank.combine(updates, coefficients.tolist())
    update, cut = lowrank.truncate(exact, rank or exact.rank)
    dtype = _widest(dtype for _, dtype in stored.values())
    return MergedLayer(update, next(iter(layouts.values())), dtype, Trace(gram, coefficients, cut))


def _ranks(layers: Mapping[str, MergedLayer], parameter: bool) -> dict[str, int]:
    """By module. The parameters of one module share the largest, since their names are not known."""
    ranks: dict[str, int] = {}
    for name, layer in layers.items():
        if layer.layout.parameter == parameter:
            ranks[unwrapped(name)] = max(ranks.get(unwrapped(name), 0), layer.update.rank)
    return ranks


def _lora_bias(adapters: Sequence[Adapter], name: str, weights: Tensor) -> Tensor:
    terms = [
        float(w) * adapter.bias(name) for adapter, w in zip(adapters, weights, strict=True) if name in adapter.layers
    ]
    return reduce(torch.add, terms)


def _saved_tensors(adapters: Sequence[Adapter], weights: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
    """The tensors that are not updates, under the keys that they have once `layers` are wrapped."""
    tensors = {}
    for name in sorted({name for adapter in adapters for name in adapter.saved}):
        module, _, leaf = name.rpartition(".")
        while module in layers:
            module += WRAPPED
        tensors[f"{PREFIX}{module}.{leaf}" if module else PREFIX + leaf] = _average(adapters, name, weights)
    return tensors


def _average(adapters: Sequence[Adapter], name: str, weights: Tensor) -> Tensor:
    holders = [adapter for adapter in adapters if name in adapter.saved]
    _check_alike(name, {adapter.config.folder: adapter.file.shapes[adapter.saved[name]] for adapter in holders})
    tensors = [adapter.file.read(adapter.saved[name]) for adapter in holders]
    equal = all(torch.equal(tensor, tensors[0]) for tensor in tensors[1:])
    frozen = equal and not any(adapter.config.saves(name) for adapter in holders)
    if len(holders) < len(adapters) and not frozen:
        lacking = next(adapter for adapter in adapters if name not in adapter.saved)
        raise UserError(
            f"{holders[0].config.folder} holds {name} and {lacking.config.folder} doesn't, so averaging it would "
            "need the base model. Merge only adapters that save the same biases and modules."
        )
    if equal or not tensors[0].is_floating_point():  # counters, such as batch norm's, come from the best input
        return tensors[0]
    mean = reduce(torch.add, (float(w) * tensor.float() for w, tensor in zip(weights, tensors, strict=True)))
    return mean.to(_widest(tensor.dtype for tensor in tensors))


def _check_alike(name: str, shapes: Mapping[Path, object]) -> None:
    first = next(iter(shapes))
    for folder, shape in shapes.items():
        if shape != shapes[first]:
            raise UserError(
                f"{name} has another shape in {folder} than in {first}. Merge only adapters of one base model."
            )


def _widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return reduce(torch.promote_types, dtypes)
