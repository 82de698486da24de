"""Reading one LoRA adapter: every tensor in it is understood, or the adapter is refused."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import torch
from torch import Tensor

from project.errors import UserError
from project.folders import ADAPTER_WEIGHTS
from project.merging.files import TensorFile
from project.merging.layout import PREFIX, Layout, bias_key, factor_keys, unwrapped
from project.merging.lora_config import LoraConfig, Scaling, read_config
from project.merging.lowrank import LowRank

FACTOR_A = re.compile(rf"{re.escape(PREFIX)}(?P<layer>.+)\.lora_(?:A\.weight|(?P<embedding>embedding_A))")
FROZEN = re.compile(r".*\.(base_layer|embed_tokens|lm_head)\.(weight|bias)")
"""Copies of the base model's embeddings, which peft saves when they were targeted or resized."""


@dataclass(frozen=True)
class Layer:
    layout: Layout
    scale: float


@dataclass(frozen=True)
class Adapter:
    """An adapter's structure. Its tensors stay on disk until they are asked for."""

    config: LoraConfig
    file: TensorFile
    layers: dict[str, Layer]
    saved: dict[str, str]
    """The key of each tensor that is stored whole, by its name in the base model."""

    def update(self, name: str) -> tuple[LowRank, torch.dtype]:
        """A layer's s·BA in fp32, and the dtype that it was stored in."""
        layer = self.layers[name]
        a, b = (self.file.read(key) for key in factor_keys(name, layer.layout.embedding))
        return layer.layout.unpack(a.float(), layer.scale * b.float()), b.dtype

    def bias(self, name: str) -> Tensor:
        """What a layer's `lora_bias` adds to its output, in fp32."""
        return self.layers[name].scale * self.file.read(bias_key(name)).float()


def read_adapter(folder: Path) -> Adapter:
    config = read_config(folder)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter again as safetensors, or leave it out.")
    file = TensorFile(folder / ADAPTER_WEIGHTS)
    layers = _layers(config, file)
    return Adapter(config, file, layers, _saved(config, file, layers))


def _layers(config: LoraConfig, file: TensorFile) -> dict[str, Layer]:
    by_module: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(FACTOR_A.fullmatch, file.shapes)):
        by_module[unwrapped(match["layer"])].append(match)
    if not by_module:
        raise UserError(f"{file.path} holds no LoRA factors under {PREFIX}*. Save it with peft, or leave it out.")
    layers = {}
    for module, matches in by_module.items():
        experts, scalings = _scalings(config, module, [file.shapes[match[0]][0] for match in matches])
        for match, scaling in zip(matches, scalings, strict=True):
            name, embedding = match["layer"], bool(match["embedding"])
            outputs, inputs = _sizes(file, name, embedding)
            layout = Layout(embedding, bool(config.parameters(module)), experts, outputs, inputs)
            layers[name] = Layer(layout, scaling.scale)
    return layers


def _scalings(config: LoraConfig, module: str, rows: list[int]) -> tuple[int, tuple[Scaling, ...]]:
    """The number of experts in `module`, and the scaling of each of its A factors, which have these many rows.

    Keys don't say which parameter a factor belongs to, so try every pairing, and keep those where rows = experts·r.
    """
    parameters = config.parameters(module)
    names = [f"{module}.{parameter}" for parameter in parameters] or [module]
    readings = set()
    for scalings in permutations(map(config.scaling, names), len(rows)):
        experts = rows[0] // scalings[0].rank if parameters else 1
        if rows == [experts * scaling.rank for scaling in scalings]:
            readings.add((experts, scalings))
    if not readings:
        raise UserError(
            f"{config.folder}: the factors of {module} don't have the rank that the config gives them. "
            "Restore the config that was saved with these weights."
        )
    if len(readings) > 1:
        raise UserError(
            f"{config.folder}: rank_pattern or alpha_pattern treats the parameters of {module} differently "
            f"({', '.join(parameters)}), and the file doesn't say which factors are whose. Leave this adapter out."
        )
    return readings.pop()


def _sizes(file: TensorFile, layer: str, embedding: bool) -> tuple[int, tuple[int, ...]]:
    key_a, key_b = factor_keys(layer, embedding)
    if key_b not in file.shapes:
        raise UserError(f"{file.path} has {key_a} without {key_b}. Restore it from a copy, or leave it out.")
    a, b = file.shapes[key_a], file.shapes[key_b]
    if len(a) < 2 or b[1:] != (a[0], *[1] * (len(a) - 2)):
        kind = "is a grouped convolution" if len(a) > 2 else f"has factors of shapes {a} and {b}"
        raise UserError(f"{file.path}: {layer} {kind}, which can't be merged. Leave this adapter out.")
    return b[0], a[1:]


def _saved(config: LoraConfig, file: TensorFile, layers: dict[str, Layer]) -> dict[str, str]:
    factors = {key for name, layer in layers.items() for key in factor_keys(name, layer.layout.embedding)}
    if config.option("lora_bias"):
        factors |= {bias_key(name) for name in layers}
    if missing := factors - file.shapes.keys():
        raise UserError(f"{file.path} lacks {min(missing)}. Restore it from a copy, or leave it out.")
    saved = {}
    for key in sorted(file.shapes.keys() - factors):
        if ".lora_" in key or not key.startswith(PREFIX) or not (config.saves(key) or FROZEN.fullmatch(key)):
            raise UserError(
                f"{file.path} holds {key}, which is not a LoRA factor, a bias or a saved module, so it can't be "
                "merged. Leave this adapter out."
            )
        saved[unwrapped(key.removeprefix(PREFIX))] = key
    return saved
