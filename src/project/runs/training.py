"""Putting a run together, and handing it to Lightning."""

import os
import shutil
from pathlib import Path

import torch
from lightning import Trainer

from project import terminal
from project.data.datamodule import Batches, DataModule
from project.data.rows import fingerprint
from project.errors import UserError, is_out_of_memory
from project.models import hardware
from project.models.backbone import Backbone
from project.models.settings import Manifest
from project.models.source import Source
from project.runs import cautions, quiet, schedule, summary
from project.runs.callbacks import Checkpointing, Curves, MergeAfterFit
from project.runs.config import PRECISIONS, RunConfig
from project.runs.inputs import Inputs
from project.runs.result import Result
from project.runs.run import Run
from project.runs.tracking import Tracker
from project.tasks.embedding.module import EmbeddingTuner
from project.tasks.opsd.module import OpsdTuner
from project.tasks.opsd.settings import OpsdSettings
from project.tasks.tuner import Plan, Tuner

_FEATURES = ".features"
_MOST_WORKERS = 4


def train(config: RunConfig, folder: Path, inputs: Inputs) -> Result:
    quiet.silence_libraries()
    device = _device(config)
    with terminal.progress("Loading the model", None):
        tuner = _tuner(config, inputs, _backbone(config, inputs.model, device))
    tracker = Tracker.start(config.tracking, config.name, {**config.choices, "run_folder": str(folder)})
    run = Run(folder, config, inputs.splits, tuner, _manifest(config, tuner), tracker)
    try:
        config.write(folder)
        _describe(run)
        features = config.backbone.feature_cache_dir or folder / _FEATURES
        for backbone in tuner.backbones():
            backbone.reuse_features(features, int(config.backbone.feature_cache_gb * 2**30))
        result = _fit(run, device)
    except BaseException as error:
        tracker.end("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    finally:
        shutil.rmtree(folder / _FEATURES, ignore_errors=True)
    tracker.end("FINISHED")
    return result


def _device(config: RunConfig) -> torch.device:
    if config.trainer.accelerator == "auto":
        return hardware.default_device()
    if config.trainer.accelerator == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"trainer.accelerator is {config.trainer.accelerator}, but torch sees no GPU. Set it to cpu.")
    return torch.device("cuda")


def _backbone(config: RunConfig, source: Source, device: torch.device) -> Backbone:
    asked = PRECISIONS[config.trainer.precision]
    dtype = getattr(torch, asked) if asked else hardware.fastest_dtype(device)
    backbone = Backbone(source, config.model_profile, config.collator, dtype)
    torch.manual_seed(config.seed)  # for LoRA's A
    backbone.tune(config.lora, gradient_checkpointing=config.backbone.gradient_checkpointing)
    return backbone.to(device)


def _tuner(config: RunConfig, inputs: Inputs, backbone: Backbone) -> Tuner:
    workers = config.data.workers
    if workers is None:  # on a CPU, workers would only take cores from the model
        workers = 0 if backbone.device.type == "cpu" else min(_MOST_WORKERS, (os.cpu_count() or 1) - 1)
    steps = schedule.count_steps(config, len(inputs.splits.train))
    plan = Plan(steps, config.data.batch_size, config.data.chunk_size, workers, config.seed, config.optimizer)
    if not isinstance(config.task, OpsdSettings):
        return EmbeddingTuner(backbone, plan, config.task, inputs.splits.train)
    other = None
    if inputs.teacher:
        other = Backbone(inputs.teacher, config.model_profile, config.collator, backbone.dtype).to(backbone.device)
    return OpsdTuner(backbone, plan, config.task, inputs.splits, other)


def _manifest(config: RunConfig, tuner: Tuner) -> Manifest:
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


def _describe(run: Run) -> None:
    trained = sum(weight.numel() for weight in run.tuner.weights.values())
    total = sum(weight.numel() for weight in run.tuner.backbone.parameters())
    summary.fact(
        "device", f"{run.tuner.backbone.device}, {run.manifest.dtype}; {trained:,} of {total:,} weights trained"
    )
    for caution in cautions.before_training(run):
        terminal.warn(caution)
    terminal.say()
    fingerprints = {f"fingerprint.{name}": fingerprint(rows) for name, rows in run.splits.named().items()}
    run.tracker.params(run.config.flat() | fingerprints | {"dtype": run.manifest.dtype})


def _fit(run: Run, device: torch.device) -> Result:
    plan, rows = run.tuner.plan, run.splits.train
    finish = MergeAfterFit(run)
    # Lightning runs in full precision because the backbone casts for itself, the same way with or without a Trainer.
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        callbacks=[Curves(run), Checkpointing(run, schedule.validation_steps(run.config, len(rows))), finish],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=run.folder,
    )
    batches = Batches(rows, plan.batch_size, plan.seed, run.tuner.preparer())
    try:
        trainer.fit(run.tuner, datamodule=DataModule(batches, range(run.tuner.step, plan.steps), plan.workers))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"The {device.type} device ran out of memory at {plan.rows_per_pass} rows a pass. Lower data.chunk_size, "
            "which keeps the gradient, or set backbone.gradient_checkpointing=true, or lower collator.image_size."
        ) from error
    return finish.result
