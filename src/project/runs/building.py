"""A run's config to the model and the task that it trains."""

from pathlib import Path

import torch

from project.models import hardware
from project.models.backbone import Backbone
from project.models.loading import backbone_class
from project.models.settings import Manifest
from project.models.source import Source
from project.runs import schedule
from project.runs.config import RunConfig
from project.runs.inputs import Inputs
from project.runs.starting import fold_start
from project.tasks.embedding.module import EmbeddingTuner
from project.tasks.opsd.module import OpsdTuner
from project.tasks.opsd.settings import OpsdSettings
from project.tasks.tuner import Plan, Tuner


def build_tuner(config: RunConfig, inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Tuner:
    def load(source: Source) -> Backbone:
        profile, quantization = config.model_profile, config.backbone.quantization
        return backbone_class(profile)(source, profile, config.collator, dtype, quantization, device)

    if config.model:
        fold_start(config, Path(inputs.model.path), dtype)
    backbone, settings = load(inputs.model), config.backbone
    torch.manual_seed(config.seed)  # for LoRA's A, which so starts the same on every rank
    backbone.tune(
        config.lora, gradient_checkpointing=settings.gradient_checkpointing, balance_loss=settings.balance_loss
    )
    backbone.to(device)
    if settings.compile:
        backbone.compile_layers()
    workers = hardware.count_workers(config.data.workers, device)
    steps = schedule.count_steps(config, len(inputs.splits.train))
    plan = Plan(steps, config.data.batch_size, config.data.chunk_size, workers, config.seed, config.optimizer)
    if not isinstance(config.task, OpsdSettings):
        return EmbeddingTuner(backbone, plan, config.task, inputs.splits.train)
    other = load(inputs.teacher).to(device) if inputs.teacher else None
    return OpsdTuner(backbone, plan, config.task, inputs.splits, other)


def manifest_of(config: RunConfig, tuner: Tuner) -> Manifest:
    backbone = tuner.backbone
    dtype, task = hardware.dtype_name(backbone.dtype), config.task.model_dump()
    return Manifest.describing(backbone.source, backbone.profile, config.collator, task, dtype, backbone.quantization)
