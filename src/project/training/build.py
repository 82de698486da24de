"""A run's config to the module that trains it."""

from functools import partial
from pathlib import Path

import torch

from project.config import schedule
from project.config.schema import RunConfig
from project.core.errors import UserError
from project.data.store import digest_of_fields
from project.models import hardware
from project.models.backbone import Backbone
from project.models.loading import build_backbone
from project.models.memory import weight_bytes
from project.models.pretrained.source import Source
from project.models.settings import LoraSettings, Manifest
from project.models.targets import lora_targets
from project.tasks import parallel
from project.tasks.base import TRAINED
from project.tasks.module import TaskModule, TrainingArgs
from project.tasks.registry import BUILT_IN
from project.training.components import callbacks_may_read_weights
from project.training.inputs import Inputs
from project.training.launch.placement import ranks_per_node
from project.training.sharding.exchange import Exchange
from project.training.sharding.loading import lay_out, load_sharded
from project.training.start import fold_start


def build_module(config: RunConfig, inputs: Inputs, device: torch.device, dtype: torch.dtype) -> TaskModule:
    settings, task, ranks = config.backbone, config.get_task(), _ranks_to_shard_over(config, device)
    if config.model:
        start = Path(inputs.sources[TRAINED].path)
        if not start.exists():
            check_can_fold(config, device, dtype)
        fold_start(config, start, dtype)
    backbones = _load_backbones(config, inputs, device, dtype, ranks)
    # peft adds LoRA into a copy of fused experts, and the graph would keep the whole copy of every layer.
    copies = ranks > 1 and lora_targets(backbones[TRAINED].model, backbones[TRAINED].anatomy, config.lora)[1]
    recomputes = settings.gradient_checkpointing or bool(config.lora.r and copies)
    torch.manual_seed(config.seed)  # for LoRA's A, and a loss's weights, which so start the same on every rank
    backbones[TRAINED].tune(config.lora, gradient_checkpointing=recomputes, balance_loss=settings.balance_loss)
    for backbone in backbones.values():
        backbone.to(device)
        if task.usage == "generator":
            backbone.check_generates()
    if settings.compile:
        backbones[TRAINED].compile_layers()
    weights = {key: weight_bytes(backbone) for key, backbone in backbones.items()}
    for key, backbone in backbones.items():
        backbone.others_bytes = sum(weights.values()) - weights[key]
    module = task.module(config, backbones, inputs.splits, training_args(config, len(inputs.splits.train), device))
    module.backbones = backbones
    trained = set(map(id, module.weights.values()))
    for name in (
        name for name, weight in module.named_parameters() if weight.requires_grad and id(weight) not in trained
    ):
        raise UserError(
            f"{type(module).__name__} holds {name}, which would never be trained. Pass it to add_parameter, or its "
            "module to add_loss, or freeze it."
        )
    return module


def check_can_fold(config: RunConfig, device: torch.device, dtype: torch.dtype) -> None:
    if config.model and _ranks_to_shard_over(config, device) > 1:
        raise UserError(
            "model= is folded into a whole copy of its base, which trainer.strategy=fsdp never holds. Do that once on "
            f"a machine with enough main memory: python -m project.export model={config.model} output=DIR "
            f"dtype={hardware.dtype_name(dtype)}. Then set backbone.path=DIR in its place."
        )


def _ranks_to_shard_over(config: RunConfig, device: torch.device) -> int:
    """On the meta device, those that the run would have."""
    if config.trainer.strategy != "fsdp":
        return 1
    return ranks_per_node(config.trainer) * config.trainer.num_nodes if device.type == "meta" else parallel.count()


def _load_backbones(
    config: RunConfig, inputs: Inputs, device: torch.device, dtype: torch.dtype, ranks: int
) -> dict[str, Backbone]:
    exchange = Exchange(device) if ranks > 1 and device.type != "meta" else None
    # A user's task or callback gets the model, and may read its vocabulary's weights, or any of the layer at work.
    is_all_ours = config.task.name in BUILT_IN and not (ranks > 1 and callbacks_may_read_weights(config))
    # A layer that is recomputed in parts would be gathered twice in the backward pass.
    options = {"vocabulary": is_all_ours, "whole_layers": not is_all_ours or config.backbone.gradient_checkpointing}

    def load(source: Source, lora: LoraSettings | None) -> Backbone:
        build = partial(build_backbone, source, config.model_profile, config.collator, config.backbone, dtype)
        if ranks == 1:
            return build(device)
        if exchange:
            return load_sharded(build, lora, exchange, **options)
        return lay_out(build, lora, ranks, **options)

    return {key: load(source, config.lora if key == TRAINED else None) for key, source in inputs.sources.items()}


def training_args(config: RunConfig, rows: int, device: torch.device) -> TrainingArgs:
    return TrainingArgs(
        steps=schedule.count_steps(config, rows),
        batch_size=config.data.batch_size,
        chunk_size=config.data.chunk_size,
        chunk_tokens=config.data.chunk_tokens,
        workers=hardware.count_workers(config.data.workers, device),
        seed=config.seed,
        optimizer=config.optimizer,
        scheduler=config.scheduler,
        warmup_steps=schedule.warmup_steps(config, rows) if config.extended_from else None,
    )


def manifest_of(config: RunConfig, module: TaskModule) -> Manifest:
    backbone = module.backbone
    dtype, task = hardware.dtype_name(backbone.dtype), config.task.model_dump() | {"usage": config.get_task().usage}
    return Manifest.describing(backbone.source, backbone.profile, config.collator, task, dtype, backbone.quantization)


def digests_of(inputs: Inputs, module: TaskModule) -> dict[str, str]:
    """Of all that a resume must find as it was: the rows, the frozen weights and the user's code."""
    data = {
        f"the {name} split": digest_of_fields(rows, "digest", "second", "set")
        for name, rows in inputs.splits.named().items()
    }
    if any(other != data for other in parallel.gather(data)):
        raise UserError(
            "The ranks have read different rows. Check that every node sees the same files, and that every image can "
            "be read or fetched from each."
        )
    return data | {key: backbone.signature for key, backbone in module.backbones.items()} | inputs.code
