"""The training step that every task shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn

from project.core import terminal
from project.core.errors import NO_RESUME, UserError, is_out_of_memory
from project.models.backbone import Backbone
from project.models.memory import PassSize
from project.models.shards import is_sharded
from project.tasks import optim, parallel
from project.tasks.base import TRAINED
from project.tasks.losses import build_loss
from project.tasks.parallel import Mean
from project.tasks.scores import Scores
from project.tasks.settings import OptimizerSettings, SchedulerSettings

LOSS = "train/loss"
_LEAST_LOSS_SCALE = 2.0**-14


@dataclass(frozen=True)
class TrainingArgs:
    steps: int
    batch_size: int
    chunk_size: int | None = None
    workers: int = 0
    seed: int = 0
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    scheduler: SchedulerSettings = field(default_factory=SchedulerSettings)
    chunk_tokens: int | None = None
    warmup_steps: int | None = None
    """With none, `optimizer.warmup_ratio` of `steps`."""

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.batch_size / parallel.count())

    @property
    def rows_per_pass(self) -> int:
        return self.chunk_size or self.rows_per_rank


class NotFinite(UserError):
    """A step's loss or gradient. The message ends where that step's rows can be listed."""


class StepFailed(UserError):
    """For `accumulate` to raise on any rank. Every rank then raises it, and the run saves the last whole step."""


class TaskModule(LightningModule, ABC):
    """A task says how a batch gives gradients, and how a model is scored. This class reduces, clips, steps and logs.

    Optimization is manual, because Lightning's automatic mode has one backward pass a step, and a task may need many.
    """

    curves: tuple[str, ...] = (LOSS,)
    """The keys that `accumulate` may return, with the loss first."""
    whole_batch: ClassVar[bool] = False
    """Whether `collate_fn` gets the rows of all ranks, and picks this rank's share itself."""
    metric: str
    """The score that ranks checkpoints."""
    higher_is_better = True

    def __init__(self, backbone: Backbone, args: TrainingArgs) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.backbone, self.args = backbone, args
        self.backbones = {TRAINED: backbone}
        """By config key. A run adds the others that its task named in `sources`."""
        self.step = 0
        """How many steps are done. It equals the Trainer's `global_step`, and is there without a Trainer too."""
        self._groups, self._extra = optim.by_rate(backbone, args.optimizer), dict[str, nn.Parameter]()
        self.weights = {name: weight for group in self._groups.values() for name, weight in group.items()}
        self._losses_by_prefix: dict[str, nn.Module] = {}
        self.train_passes = PassSize.of(backbone, args.rows_per_pass, args.chunk_tokens, training=True)
        self.eval_passes = PassSize.of(backbone, args.rows_per_pass, args.chunk_tokens)
        self.scaler = torch.amp.GradScaler(backbone.device.type, enabled=backbone.dtype == torch.float16)
        self._is_scoring_apart = False
        self.overflows = 0
        """How often a float16 gradient has overflowed."""
        self._redoes_overflows = True
        self._failure = ""
        self.validation: Scores | None = None
        """The newest validation scores."""
        if backbone.routing:
            backbone.routing.scale = self.scale

    # What a task fills in.

    @abstractmethod
    def collate_fn(self) -> Callable[[Sequence[Any]], Any]:
        """A function from this rank's rows of a step to its batch. It runs in loader workers, so it holds no model."""

    @abstractmethod
    def accumulate(self, batch: Any) -> Mapping[str, Mean]:
        """Runs the backward passes of this rank's summed loss, through `scale`, and returns (sum, count) by curve.

        The gradient is then divided by all ranks' count of `train/loss`. It is called again if memory runs out.
        """

    @abstractmethod
    def score(self, rows: Sequence[Any], label: str) -> Scores:
        """Scores the present weights. Every rank takes part and gets the result; no Trainer is needed."""

    def audit(self, base: Scores) -> Scores:
        """Checks before training, given the untuned model's validation scores. The metrics have their MLflow names."""
        return Scores({})

    def after_update(self) -> None:
        """Called when the weights have changed."""

    def extra_state(self) -> dict[str, Tensor]:
        """Tensors that training changes, besides the weights and added parameters. A resume fills them in place."""
        return {}

    def examples(self) -> Callable[[Path], None] | None:
        """If this step has something for a person to look at, a function that writes it into a folder."""
        return None

    # The step.

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        curves = self.gradient(batch)
        updates = LOSS in curves and self._unscale(curves)  # with no loss, the batch had nothing to learn from
        if updates:
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                callback.on_after_backward(self.trainer, self)
                callback.on_before_optimizer_step(self.trainer, self, self.optimization.optimizer)
            curves["train/grad_norm"] = self._clip(curves[LOSS])
        if LOSS in curves:
            curves["train/lr"] = self.optimization.lr
        self.optimizers().step(skip=not updates)  # type: ignore[union-attr] # a skipped step counts in `global_step`
        if updates:
            self.after_update()
        self.optimization.advance_schedule()
        self.step += 1
        self._log_means(curves)
        return curves | (
            {"loss": torch.tensor(curves[LOSS])} if LOSS in curves else {}
        )  # the key that callbacks expect

    def gradient(self, batch: Any) -> dict[str, float]:
        """Leaves the gradient of the mean loss over all ranks on the weights, with one sync, and returns the curves.

        If any rank runs out of memory, or float16 overflows, every rank does the step again from its start.
        """
        while True:
            self.train()  # scoring, and `from_pretrained`, leave the model in evaluation mode
            torch.manual_seed(self.seed_for(self.step, parallel.rank()))
            self.zero_gradients()
            curves = self._replica.reduce(self._try_to_accumulate(batch))
            if curves is None and (failures := list(filter(None, parallel.gather(self._failure)))):
                raise StepFailed(failures[0])
            if curves is not None and not (self._redoes_overflows and self._overflowed(curves)):
                break
        if (routing := self.backbone.routing) and routing.tally is not None:
            curves |= routing.curves(routing.tally)
        return curves

    def validation_step(self, rows: Sequence[Any], batch_idx: int) -> None:
        """A whole split is one batch, since a retrieval metric is no mean over batches."""
        self.validation = self.score(rows, "Validating")
        self._log_means({f"val/{name}": value for name, value in self.validation.metrics.items()})
        if self.optimization.follows_validation:
            self.optimization.scheduler.step(self.validation.metrics[self.metric])

    def configure_optimizers(self) -> Any:
        schedule = {"scheduler": self.optimization.scheduler, "interval": "step"}  # for LearningRateMonitor
        return {"optimizer": self.optimization.optimizer, "lr_scheduler": schedule}

    # What a task may use.

    def scale(self, loss: Tensor) -> Tensor:
        """What a loss goes through before its backward pass, so that float16 doesn't round small gradients away."""
        return self.scaler.scale(loss)

    def seed_for(self, *place: int) -> int:
        """Random numbers follow from the run's seed and the place, never from what was drawn before."""
        return int(np.random.SeedSequence([self.args.seed, len(place), *place]).generate_state(1, np.uint64)[0])

    def add_parameter(self, name: str, weight: nn.Parameter) -> None:
        """In `__init__`: has a weight outside the model synced, clipped, stepped without decay, and saved."""
        self.weights[name] = self._extra[name] = weight

    def add_loss(self, loss: nn.Module | Mapping[str, Any], prefix: str = "loss.") -> nn.Module:
        """In `__init__`: trains and saves what a loss holds. It is a module, or a `task.loss` with its `_target_`."""
        module = (loss if isinstance(loss, nn.Module) else build_loss(loss)).to(self.backbone.device)
        for name, weight in module.named_parameters():
            if weight.requires_grad:
                self.add_parameter(prefix + name, weight)
        self._losses_by_prefix[prefix] = module
        return module

    # What a run uses.

    @cached_property
    def optimization(self) -> optim.Optimization:
        settings = self.args.optimizer, self.args.scheduler, self.args.steps, self.args.warmup_steps
        return optim.Optimization(self._groups, self._extra, *settings, higher_is_better=self.higher_is_better)

    def batch_fn(self) -> Callable[[Sequence[Any]], Any]:
        """From a step's rows, those of all ranks, to this rank's batch."""
        return partial(_collate, self.collate_fn(), slice(None) if self.whole_batch else parallel.share())

    def score_apart(self, rows: Sequence[Any], label: str) -> Scores:
        """Before and after training, where there is no step for `log` to write at."""
        self._is_scoring_apart = True
        try:
            return self.score(rows, label)
        finally:
            self._is_scoring_apart = False

    def zero_gradients(self) -> None:
        self._replica.zero_grad()
        if self.backbone.routing:
            self.backbone.routing.tally = self._replica.spare

    def training_state(self) -> dict[str, Any]:
        """All that a resume needs besides the model's weights. The data order and random numbers follow the step."""
        scaling = {"scaler": self.scaler.state_dict(), "overflows": self.overflows, "redo": self._redoes_overflows}
        return self.optimization.state_dict() | scaling | {"extra": self._tensors_to_keep()}

    @torch.no_grad()
    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        """A run of format 1 skipped the steps that overflowed, and carries on as it would have."""
        self.step, self.overflows, self._redoes_overflows = step, state.get("overflows", 0), state.get("redo", False)
        for name, tensor in self._tensors_to_keep().items():
            tensor.copy_(state["extra"][name])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.optimization.load_state_dict(state, step)

    def release(self) -> None:
        """Frees what only training needs."""
        for weight in self.weights.values():
            weight.grad = None
        if optimization := vars(self).pop("optimization", None):
            optimization.optimizer.state.clear()  # the Trainer still holds it
        vars(self).pop("_replica", None)
        if self.backbone.routing:
            self.backbone.routing.tally = None

    def log(self, *arguments: Any, **options: Any) -> None:
        """Lightning would look for a batch's size in its tensors, and ours have none. Each step weighs the same."""
        options["batch_size"] = options.get("batch_size") or 1
        if not self._is_scoring_apart:
            super().log(*arguments, **options)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """The backbone pads and moves one pass at a time."""
        return batch

    @cached_property
    def _replica(self) -> parallel.Replicated:
        routing = self.backbone.routing
        return parallel.Replicated(list(self.weights.values()), self.curves, routing.tally_size if routing else 0)

    def _tensors_to_keep(self) -> dict[str, Tensor]:
        losses = self._losses_by_prefix.items()
        buffers = {prefix + name: each for prefix, loss in losses for name, each in loss.named_buffers()}
        return {**self._extra, **buffers, **self.extra_state()}

    def _try_to_accumulate(self, batch: Any) -> Mapping[str, Mean] | None:
        self.train_passes.begin()
        self._failure = ""
        try:
            means = self.accumulate(batch)
        except StepFailed as error:
            self._failure = str(error)
            return None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            if self.curves[0] != LOSS or LOSS not in means or means.keys() - {*self.curves}:
                raise UserError(
                    f"{type(self).__name__}.accumulate returned {', '.join(means)}, and its curves are "
                    f"{', '.join(self.curves)}. List every key in curves, and have {LOSS} first. {NO_RESUME}."
                )
            return means
        self.train_passes.halve()  # only now, since the exception held on to the failed pass's tensors
        return None

    def _overflowed(self, curves: Mapping[str, float]) -> bool:
        """If so, halves the loss scale. A loss that is not finite itself is past helping."""
        if not self.scaler.is_enabled() or not math.isfinite(curves.get(LOSS, math.nan)):
            return False
        self.scale(torch.zeros((), device=self.backbone.device))  # a rank that had no rows has not set its scaler up
        if self.scaler.get_scale() < _LEAST_LOSS_SCALE or self._replica.gradients.isfinite().all():
            return False
        self.overflows += 1
        self.scaler.unscale_(self.optimization.optimizer)
        self.scaler.update()
        return True

    def _unscale(self, curves: dict[str, float]) -> bool:
        """Returns whether the gradient can be used."""
        if not self.scaler.is_enabled():
            return True
        if not self._redoes_overflows and self._overflowed(curves):
            terminal.warn(f"Step {self.step + 1} overflowed in float16, and was skipped.")
            return False
        curves["train/loss_scale"] = self.scaler.get_scale()
        self.scaler.unscale_(self.optimization.optimizer)
        self.scaler.update()
        return True

    def _clip(self, loss: float) -> float:
        norm = optim.clip(list(self.weights.values()), self.args.optimizer.max_grad_norm)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            sharded = "A sharded weight is NaN if code of yours reads it while its layer is not computing. "
            raise NotFinite(
                f"Step {self.step + 1} gave a loss of {loss:g} and a gradient norm of {norm:g}, so the run stopped "
                f"before changing the weights. {NO_RESUME}, so start a new run, with model=RUN/checkpoints/last to "
                f"keep what it has saved. {sharded if is_sharded(self.backbone) else ''}Lower optimizer.lr, or set "
                "trainer.precision=32-true, or check the step's rows:"
            )
        return norm

    def _log_means(self, means: Mapping[str, float]) -> None:
        """They are reduced already. Through `log`, a step that lacks a curve would repeat its last value."""
        exact = {name: torch.tensor(value, dtype=torch.float64) for name, value in means.items()}
        self.log_dict(exact, logger=False)
        for logger in self.loggers:
            logger.log_metrics(dict(means), self.step)
            logger.save()


def _collate(collate: Callable[[Sequence[Any]], Any], share: slice, rows: Sequence[Any]) -> Any:
    return collate(rows[share])
