"""What a run would train, and what it would show the model. No weights are read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from project.config import schedule
from project.config.schema import PRECISIONS, RunConfig
from project.core import quiet, terminal
from project.data.batches import Batches
from project.data.collate.prepared import Prepared
from project.data.rows import Row
from project.models import hardware, weights
from project.models.backbone import Backbone
from project.models.shards import is_sharded
from project.tasks.module import TaskModule
from project.training import components, diagnostics, estimate
from project.training.build import build_module, check_can_fold
from project.training.inputs import Inputs
from project.training.launch import placement
from project.training.reading import tell_cuts

_ROWS = 4


def show(config: RunConfig, inputs: Inputs, *, folding: Path | None = None) -> None:
    """`folding` is the tuned model that a new run would first fold into this base."""
    quiet.silence_libraries()
    components.build_callbacks(config)
    components.try_optimizer_and_loss(
        config, schedule.count_steps(config, len(inputs.splits.train)), torch.device("cpu")
    )
    device, name = _device_of(config), PRECISIONS[config.trainer.precision]
    dtype = getattr(torch, name) if name else hardware.fastest_dtype(device)
    check_can_fold(config.model_copy(update={"model": folding}), torch.device("meta"), dtype)
    with terminal.progress("Laying the model out", None):
        module = build_module(config, inputs, torch.device("meta"), dtype)
    backbone = module.backbone
    diagnostics.check_room(inputs.splits, backbone)
    _parts(backbone)
    _targets(backbone)
    rows = Batches.of(inputs.splits.train, config.data, config.seed, list).rows(0)
    seen = config.get_task().preview(module, rows)
    _batch([row.origin for row in rows], seen, backbone)
    _sizes(config, module, inputs.splits.train, seen, device)
    if cut := {item.item.digest for row in seen for item in row.values() if item.was_cut}:
        terminal.warn(f"In this batch alone: {tell_cuts(len(cut), backbone.collator.max_length, config.collator)}")
    for warning in diagnostics.before_training(config, inputs.splits, backbone):
        terminal.warn(warning)


def _device_of(config: RunConfig) -> torch.device:
    """A preview may run on a machine that lacks the run's GPUs."""
    return torch.device("cpu") if config.trainer.accelerator == "cpu" else hardware.default_device()


def _sizes(
    config: RunConfig, module: TaskModule, rows: Sequence[Row], batch: Sequence[estimate.Seen], device: torch.device
) -> None:
    task, candidates = config.get_task(), estimate.largest_rows(rows)
    sized = zip(candidates, task.preview(module, candidates), strict=True)
    row, largest = max(sized, key=lambda each: estimate.tokens_of(each[1]))
    typical = median_low(map(estimate.tokens_of, batch))
    terminal.say(
        f"\nA typical row has {typical:,} tokens, and the largest has {estimate.tokens_of(largest):,} ({row.origin}).",
        style="bold",
    )
    ranks = placement.ranks_per_node(config.trainer) * config.trainer.num_nodes
    peak = estimate.peak_bytes(task, module, batch[::ranks], largest, device)
    shards = is_sharded(module.backbone)
    each = "a sharded rank " if shards else "a rank " * (ranks > 1)
    terminal.say(
        f"Estimated peak memory: {peak / 2**30:.1f} GiB {each}on this machine's "
        f"{'GPU' if device.type == 'cuda' else 'CPU'}, in {hardware.dtype_name(module.backbone.dtype)}. "
        "To lower it, set data.chunk_tokens, collator.image_size or backbone.gradient_checkpointing=true."
        + " trainer.strategy=fsdp splits the frozen layers over the ranks."
        * (ranks > 1 and not shards)
    )


def _parts(backbone: Backbone) -> None:
    total, trained = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for name, weight in backbone.model.named_parameters():
        parts: tuple[str, ...] = backbone.anatomy.parts_of(name) or ("other",)
        for part in (parts[:depth] for depth in range(len(parts) + 1)):
            total[part] += 0 if weights.is_adapters(name) else weight.numel()
            trained[part] += weight.numel() * weight.requires_grad
    table = terminal.table("part", "parameters", "trainable")
    for part in sorted(total, key=lambda part: (not part, part == ("other",), part)):
        label = "  " * (len(part) - 1) + part[-1] if part else "all"
        table.add_row(label, f"{total[part]:,}", f"{trained[part]:,}", style=None if part else "bold")
    terminal.say()
    terminal.say(table)
    if backbone.profile.vision_tower:
        reused = "encoded once, and reused" if backbone.can_reuse_features else "encoded at each use"
        terminal.say(f"Each image is {reused}.")


def _targets(backbone: Backbone) -> None:
    if not backbone.adapter:
        terminal.say("\nThere is no LoRA: the trainable parameters are tuned in full.")
        return
    lora: Any = backbone.adapter.base_model
    names = [*lora.targeted_module_names, *lora.targeted_parameter_names]
    terminal.say(f"\nLoRA goes on {len(names)} matrices:", style="bold")
    for line in _by_layer(names):
        terminal.say(f"  {line}")


def _by_layer(names: Iterable[str]) -> Iterator[str]:
    """Such as `layers.{0-29}.mlp.up_proj`."""
    layers = defaultdict(list)
    for name in names:
        start, number, end = found.groups() if (found := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name)) else (name, "", "")
        layers[start, end].append(number)
    for (start, end), numbers in layers.items():
        is_range = len(numbers) > 2 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
        listed = f"{numbers[0]}-{numbers[-1]}" if is_range else ",".join(numbers)
        yield start + (f"{{{listed}}}" if len(numbers) > 1 else listed) + end


def _batch(origins: Sequence[str], rows: Sequence[dict[str, Prepared]], backbone: Backbone) -> None:
    items = [item for row in rows for item in row.values()]
    lengths, images = [len(item.ids) for item in items], sum(len(item.images) for item in items)
    terminal.say(
        f"\nThe first batch has {len(rows)} rows: {len(items)} items of {min(lengths)} to {max(lengths)} tokens, with "
        f"{images} image(s). It starts with:",
        style="bold",
    )
    for origin, row in list(zip(origins, rows, strict=True))[:_ROWS]:
        terminal.say(f"\n{origin}")
        for role, item in row.items():
            notes = [f"{len(item.ids)} tokens" + ", cut" * item.was_cut, *_images(item, backbone)]
            terminal.say(f"  {role}: {'; '.join(notes)}", style="cyan")
            if item.ids:
                terminal.say(f"    {_rendered(item.ids, backbone)!r}")


def _images(item: Prepared, backbone: Backbone) -> Iterator[str]:
    for image in item.images:
        (width, height), side = (
            image.picture.size,
            round(backbone.pixels_seen(image.picture, image.among_others) ** 0.5),
        )
        yield f"a {width}×{height} {'crop' if image.picture.box else 'image'}, seen at about {side} px"


def _rendered(ids: Sequence[int], backbone: Backbone) -> str:
    """A run of one token, such as an image's, is spelled once with its count."""
    decode, text, waiting = backbone.collator.tokenizer.decode, "", list[int]()
    for token, run in groupby(ids):
        count = len(list(run))
        waiting += [token] * (count if count < 4 else 1)
        if count >= 4:
            text, waiting = f"{text}{decode(waiting)}×{count} ", []
    return text + decode(waiting)
