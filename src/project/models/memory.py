"""How much goes through the model in one pass: bounded by tokens, and halved when memory runs out."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import nn

from project.core import terminal
from project.core.errors import UserError, is_out_of_memory
from project.data.collate.prepared import Prepared
from project.data.passes import by_length
from project.models.backbone import Backbone
from project.models.shards import spared_numbers

T = TypeVar("T")
Row = TypeVar("Row")

INFERENCE_ROWS = 16
_CPU_BYTES, _CPU_TOKENS = 3 * 2**30, 2**14
"""For one rank's activations. A CPU gains nothing from larger passes, and its process is killed with no error."""
_GPU_SHARE = 0.5
"""Of the memory that the weights leave free. The rest is for logits, the vision tower and fragmentation."""
_NF4_BYTES = 0.5625
_KEPT = 0.9
"""Of the inputs and outputs of a layer's linear maps, the share that its backward pass keeps, as measured."""


@dataclass(frozen=True)
class Activations:
    """The bytes that a pass over a padded sequence holds: `per_token` · length + `per_pair` · length²."""

    per_token: float
    per_pair: float
    """For the attention mask, of which every layer keeps a copy."""

    @classmethod
    def of(cls, backbone: Backbone, *, training: bool) -> Self:
        profile, size = backbone.profile, backbone.dtype.itemsize
        stacks = [(profile.language_layers or profile.language_model[0], 1)]
        if training and profile.vision_tower and not backbone.can_reuse_features:
            stacks.append((profile.vision_layers or profile.vision_tower, 1 if profile.is_dual else _patches(backbone)))
        keeps_all = training and not getattr(backbone.model, "is_activation_checkpointing", False)
        numbers, masks = 0.0, 1
        for path, repeats in stacks:
            stack = backbone.model.get_submodule(path)
            layers = len(stack) if isinstance(stack, nn.ModuleList | nn.Sequential) else 1
            each = _KEPT * _widths(stack, backbone) / layers
            # Without a graph, or with checkpointing: about two layers at work, and a state or a KV cache for each.
            numbers += repeats * (layers * each if keeps_all else 2 * each + layers * backbone.width)
            masks = max(masks, layers * keeps_all)
        return cls(max(1.0, numbers) * size, masks * size)

    def bytes(self, length: int) -> float:
        return length * (self.per_token + length * self.per_pair)


class PassSize:
    """The most rows, and padded tokens, in one pass. One row always gets a pass, however long it is."""

    def __init__(self, rows: int, tokens: float = math.inf, *, mask_cost: float = 0, pass_cost: int = 0) -> None:
        """A sequence counts for length · (1 + `mask_cost` · length) tokens. `pass_cost` is `Backbone.pass_cost`."""
        self.rows, self.tokens, self._mask_cost, self._pass_cost = rows, tokens, mask_cost, pass_cost
        self._image_tokens = 0
        self._divisible = 0.0
        """The tokens of the largest work since `begin` that could have been split further."""

    @classmethod
    def of(
        cls, backbone: Backbone, rows: int | None = None, tokens: int | None = None, *, training: bool = False
    ) -> Self:
        """With no `tokens`, the limit follows from the model and the device's size, never from its load."""
        needs = Activations.of(backbone, training=training)
        limit = token_limit(needs, weight_bytes(backbone) + backbone.others_bytes, backbone.device)
        mask_cost = 0 if tokens else needs.per_pair / needs.per_token
        size = cls(rows or INFERENCE_ROWS, tokens or limit, mask_cost=mask_cost, pass_cost=backbone.pass_cost)
        if backbone.profile.is_dual and not backbone.can_reuse_features:
            size._image_tokens = _patches(backbone)
        return size

    def length(self, item: Prepared) -> int:
        """A dual encoder's images have no ids, and count by their patches while its vision tower is trained."""
        return len(item.ids) + self._image_tokens * len(item.images)

    def by_length(self, rows: Sequence[Row], length: Callable[[Row], int]) -> list[list[Row]]:
        """Passes of rows of like length, longest first."""
        return self._noted(by_length(rows, length, self.rows, self._pass_cost, self._room), length)

    def in_order(self, rows: Sequence[Row], length: Callable[[Row], int]) -> list[list[Row]]:
        passes: list[list[Row]] = []
        longest = 0
        for row in rows:
            longest = max(longest, length(row))
            if not passes or len(passes[-1]) >= self._room(longest):
                passes.append([])
                longest = length(row)
            passes[-1].append(row)
        return self._noted(passes, length)

    def holds_all(self, passes: Sequence[Sequence[Row]], length: Callable[[Row], int]) -> bool:
        """Whether these passes may all keep their graphs at once."""
        total = sum(self._padded(each, length) for each in passes)
        if len(passes) > 1 and total <= self.tokens:
            self._divisible = max(self._divisible, total)
        return total <= self.tokens

    def map(
        self, work: Callable[[Sequence[Row]], Sequence[T]], rows: Sequence[Row], length: Callable[[Row], int]
    ) -> list[T]:
        """One result for each row, in order. If memory runs out, it starts again with smaller passes."""
        while True:
            self.begin()
            try:
                return [result for each in self.in_order(rows, length) for result in work(each)]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.halve()  # only now, since the exception held on to the failed pass's tensors

    def begin(self) -> None:
        """Call before work that may have to be tried again."""
        self._divisible = 0

    def halve(self) -> None:
        """Call when that work has run out of memory. The smaller size stays."""
        if not self._divisible:
            raise UserError(
                "Out of memory with one row a pass. Lower collator.image_size or collator.max_length, or set "
                "backbone.quantization=nf4 (with trainer.strategy=fsdp, add devices instead). To train, start a new "
                "run with backbone.gradient_checkpointing=true."
            )
        gc.collect()
        torch.cuda.empty_cache()
        self.tokens = self._divisible / 2
        terminal.warn(
            f"Out of memory; trying again with at most {math.ceil(self.tokens)} tokens a pass, with the same result."
        )

    def _room(self, length: int) -> int:
        return max(1, int(min(self.rows, self.tokens / self._weight(length))))

    def _weight(self, length: int) -> float:
        return max(1, length) * (1 + self._mask_cost * length)

    def _padded(self, rows: Sequence[Row], length: Callable[[Row], int]) -> float:
        return len(rows) * self._weight(max(map(length, rows)))

    def _noted(self, passes: list[list[Row]], length: Callable[[Row], int]) -> list[list[Row]]:
        self._divisible = max([self._divisible, *(self._padded(each, length) for each in passes if len(each) > 1)])
        return passes


def token_limit(needs: Activations, weights: float, device: torch.device) -> float:
    if device.type != "cuda":
        return min(_CPU_TOKENS, _CPU_BYTES / needs.per_token)
    return _GPU_SHARE * (torch.cuda.get_device_properties(device).total_memory - weights) / needs.per_token


def weight_bytes(backbone: Backbone) -> float:
    """On one rank; on the meta device, as it will be. A trained weight is float32, with a gradient and two moments."""
    total = -spared_numbers(backbone.model) * backbone.dtype.itemsize
    for name, weight in backbone.model.named_parameters():
        is_matrix = (
            weight.ndim == 2 and backbone.anatomy.parts_of(name)[:1] == ("language_model",) and "embed" not in name
        )
        frozen = _NF4_BYTES if backbone.quantization and is_matrix else backbone.dtype.itemsize
        total += weight.numel() * (16 if weight.requires_grad else frozen if weight.is_meta else weight.itemsize)
    return total


def tower_bytes(backbone: Backbone, tokens: int) -> float:
    """What a frozen vision tower holds while it encodes images that come to so many tokens."""
    if not (backbone.profile.vision_layers and backbone.can_reuse_features):
        return 0
    layer = next(backbone.model.get_submodule(backbone.profile.vision_layers).children())
    return tokens * _patches(backbone) * _widths(layer, backbone) * backbone.dtype.itemsize


def _widths(stack: nn.Module, backbone: Backbone) -> int:
    """The numbers that go into and out of its linear maps for one token. Of fused experts, it meets the top few."""
    total = 0
    for name, module in stack.named_modules():
        if ".lora_" not in name and isinstance(module, nn.Linear):  # a four-bit layer is one too
            total += module.in_features + module.out_features
        elif ".lora_" not in name:
            shapes = [weight.shape for weight in module.parameters(recurse=False)]
            chosen = getattr(_config(backbone, "text_config"), "num_experts_per_tok", 1)
            total += sum(sum(shape[-2:]) * (chosen if len(shape) == 3 else 1) for shape in shapes if len(shape) > 1)
    return total


def _patches(backbone: Backbone) -> int:
    """Behind each image token, or behind each image of a dual encoder."""
    vision = _config(backbone, "vision_config")
    if backbone.profile.is_dual:
        return (getattr(vision, "image_size", 224) // getattr(vision, "patch_size", 16)) ** 2
    side = getattr(vision, "spatial_merge_size", None) or getattr(_config(backbone, ""), "scale_factor", 2)
    return int(side) ** 2


def _config(backbone: Backbone, part: str) -> Any:
    config = getattr(backbone.model, "config", None)
    return getattr(config, part, config)
