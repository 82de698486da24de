"""A run's config to the model and the task that it trains."""

import os

import torch

from project.models import hardware
from project.models.backbone import Backbone
from project.models.settings import Manifest
from project.runs import schedule
from project.runs.config import RunConfig
from project.runs.inputs import Inputs
from project.tasks.embedding.module import EmbeddingTuner
from project.tasks.opsd.module import OpsdTuner
from project.tasks.opsd.settings import OpsdSettings
from project.tasks.tuner import Plan, Tuner

_MOST_WORKERS = 4


def build_tuner(config: RunConfig, inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Tuner:
    backbone = Backbone(inputs.model, config.model_profile, config.collator, dtype)
    torch.manual_seed(config.seed)  # for LoRA's A, which so starts the same on every rank
    backbone.tune(config.lora, gradient_checkpointing=config.backbone.gradient_checkpointing)
    backbone.to(device)
    workers = config.data.workers
    if workers is None:  # on a CPU, workers would only take cores from the model
        workers = 0 if device.type == "cpu" else min(_MOST_WORKERS, (os.cpu_count() or 1) - 1)
    steps = schedule.count_steps(config, len(inputs.splits.train))
    plan = Plan(steps, config.data.batch_size, config.data.chunk_size, workers, config.seed, config.optimizer)
    if not isinstance(config.task, OpsdSettings):
        return EmbeddingTuner(backbone, plan, config.task, inputs.splits.train)
    other = (
        Backbone(inputs.teacher, config.model_profile, config.collator, dtype).to(device) if inputs.teacher else None
    )
    return OpsdTuner(backbone, plan, config.task, inputs.splits, other)


def manifest_of(config: RunConfig, tuner: Tuner) -> Manifest:
    backbone = tuner.backbone
    return Manifest.model_validate(
        {
            "base_model": backbone.source.path,
            "revision": backbone.source.revision,
            "dtype": hardware.dtype_name(backbone.dtype),
            "model_profile": config.model_profile,
            "collator": config.collator,
            **tuner.usage(),
        }
    )
