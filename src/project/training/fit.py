"""One rank's fit, from checked inputs to the result: build the module, hand it to Lightning, and finalize."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from lightning import Callback
from lightning.pytorch.loggers import Logger

from project.config import resume, schedule
from project.config.schema import PRECISIONS, RunConfig
from project.core import folders, heap, quiet, terminal
from project.core.errors import UserError, if_out_of_memory, is_out_of_memory
from project.data.batches import Batches
from project.data.store import fingerprint
from project.models import hardware
from project.models.shards import is_sharded
from project.runs import provenance, shared, summary, trained_queries
from project.runs.loggers import run_loggers
from project.runs.result import Result
from project.runs.run import Run
from project.runs.state import State
from project.runs.tracking import Tracker, status_after
from project.tasks import parallel
from project.tasks.module import NotFinite
from project.training import components, diagnostics, finalize, loop
from project.training.build import build_module, digests_of, manifest_of
from project.training.callbacks import Baseline, Checkpointing, Display
from project.training.inputs import Inputs
from project.training.launch import distributed
from project.training.launch.placement import Placement, device_of
from project.training.reading import list_skipped

_FEATURES = ".features"


@terminal.heartbeat()
def train(config: RunConfig, folder: Path, inputs: Inputs, place: Placement, earlier: State | None) -> Result:
    """`earlier` is the state of the run that this one carries on."""
    quiet.silence_libraries()
    distributed.join(config.trainer, place)
    device = device_of(config.trainer, place)
    torch.manual_seed(config.seed)
    components.build_callbacks(config)
    loggers = components.build_loggers(config, folder)
    components.try_optimizer_and_loss(config, schedule.count_steps(config, len(inputs.splits.train)), device)
    name = earlier.dtype if earlier else PRECISIONS[config.trainer.precision]
    dtype = getattr(torch, name) if name else parallel.gather(hardware.fastest_dtype(device))[0]
    too_large = f"The model doesn't fit on the {device.type} device. Start a new run with {_smaller_weights(config)}."
    with terminal.progress("Loading the model", None), if_out_of_memory(too_large):
        module = build_module(config, inputs, device, dtype)
    diagnostics.check_room(inputs.splits, module.backbone)
    manifest, digests = manifest_of(config, module), digests_of(inputs, module)
    if earlier:
        resume.check_contents(earlier.digests, digests, folder)
    parallel.barrier()  # every rank has read the folder as it was
    tracker = _tracker(config, folder, earlier) if parallel.is_first() else Tracker()
    revisions = {source.path: source.revision for source in inputs.sources.values() if source.revision}
    state = State(mlflow_run_id=tracker.run_id, dtype=manifest.dtype, revisions=revisions, digests=digests)
    state = state.model_copy(update={"test_rows": provenance.identify(inputs.splits.test)})
    run = Run(folder, config, inputs.splits, module, manifest, tracker)
    try:
        if parallel.is_first():
            state.write(folder)
            _describe(run, loggers)
        _fit(run, place, components.build_callbacks(config, module), loggers)
        module.release()
        heap.trim()
        result = finalize.finish(run)
    except BaseException as error:
        tracker.end(status_after(error))
        if is_out_of_memory(error):  # passes are halved, so it was outside them
            raise UserError(
                f"The {device.type} device ran out of memory outside the model's passes. Start a new run with a lower "
                f"lora.r or data.batch_size, or with {_smaller_weights(config)}."
            ) from error
        raise
    tracker.end("FINISHED")
    if parallel.is_first():
        shutil.rmtree(folder / _FEATURES, ignore_errors=True)
        state.model_copy(update={"finished": True}).write(folder)
    parallel.barrier()
    distributed.leave()
    return result


def _smaller_weights(config: RunConfig) -> str:
    """What would leave a rank less of the frozen weights. Four bits can't be sharded."""
    if config.trainer.strategy == "fsdp":
        return "more trainer.devices"
    if config.backbone.quantization:
        return "backbone.quantization=null and trainer.strategy=fsdp on more than four devices"
    return "backbone.quantization=nf4, or trainer.strategy=fsdp on several devices"


def _fit(run: Run, place: Placement, callbacks: Mapping[str, Callback], loggers: Sequence[Logger]) -> None:
    module, cache, device = run.module, run.config.backbone, run.module.backbone.device
    for backbone in module.backbones.values():
        features = cache.feature_cache_dir or shared.features_of(run.folder) or run.folder / _FEATURES
        backbone.reuse_features(features, int(cache.feature_cache_gb * 2**30), writers=place.count)
    progress, states = run.checkpoints.restore(module, run.manifest)
    if progress.step:
        terminal.say(f"Resuming after step {progress.step}.")
    if progress.stopped_early or progress.step == module.args.steps:
        return
    validations = schedule.validation_steps(run.config, len(run.splits.train))
    batches = Batches.of(run.splits.train, run.config.data, module.args.seed, module.batch_fn())
    ours = [Baseline(run), Display(run), Checkpointing(run, progress, validations, callbacks, states)]
    try:
        loop.run_steps(
            module,
            batches,
            run.splits.val,
            validations,
            [*callbacks.values(), *ours],
            [*loggers, *run_loggers(run.folder, run.tracker, lambda: module.step)],
            default_root_dir=run.folder,
            **distributed.strategy(device, place),
        )
    except NotFinite as error:
        raise UserError("\n  ".join([str(error), *(row.origin for row in batches.rows(module.step))])) from error


def _tracker(config: RunConfig, folder: Path, earlier: State | None) -> Tracker:
    tags = {**config.choices, "run_folder": str(folder)}
    if config.parent_run_id:
        tags["mlflow.parentRunId"] = config.parent_run_id
    return Tracker.start(config.tracking, config.name, tags, earlier.mlflow_run_id if earlier else None, folder=folder)


def _describe(run: Run, loggers: Sequence[Logger]) -> None:
    trained = sum(weight.numel() for weight in run.module.weights.values())
    total = sum(weight.numel() for weight in run.module.backbone.parameters())
    devices = f"{parallel.count()} × " * (parallel.count() > 1) + run.module.backbone.device.type
    devices += ", sharded" * is_sharded(run.module.backbone)
    summary.fact("device", f"{devices}, {run.manifest.dtype}; {trained:,} of {total:,} weights trained")
    trained_queries.keep(run.folder, run.splits.train, run.config.model)
    if run.splits.skipped:
        folders.write_json(run.folder / diagnostics.SKIPPED, {"rows": list_skipped(run.splits.skipped)})
    for warning in diagnostics.before_training(run.config, run.splits, run.module.backbone):
        terminal.warn(warning)
    terminal.say()
    fingerprints = {f"fingerprint.{name}": fingerprint(rows) for name, rows in run.splits.named().items()}
    params = run.config.flat() | fingerprints | {"dtype": run.manifest.dtype}
    run.tracker.params(params)
    if run.config.extended_from:  # a param can't be changed
        run.tracker.tags({"extended_to_step": str(run.module.args.steps)})
    for logger in loggers:
        logger.log_hyperparams(params)
