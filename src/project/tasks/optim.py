"""The optimizer and its learning-rate schedule, ours or the user's."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from project.core import user_code
from project.core.errors import UserError
from project.models import weights
from project.models.backbone import Backbone
from project.tasks.settings import RUN_LENGTH, OptimizerSettings, SchedulerSettings

Weights = dict[str, nn.Parameter]
WARMUP_STEPS = "num_warmup_steps"


def lr_factor(settings: SchedulerSettings, warmup: int, steps: int, step: int) -> float:
    """The share of the peak rate at a step, counted from 0. A decay would reach zero one step after the last."""
    if step < warmup:
        return (step + 1) / warmup
    decay = settings.decay_steps(warmup, steps)
    left = min(1.0, (steps - step) / decay) if decay else 1.0
    return (1 - math.cos(math.pi * left)) / 2 if settings.name == "cosine" else left


def by_rate(backbone: Backbone, settings: OptimizerSettings) -> dict[float, Weights]:
    """The trained weights by their peak learning rate: that of the finest part that has one."""
    rates = {part: rate for part, rate in settings.part_lr.items() if rate}
    groups: dict[float, Weights] = defaultdict(dict)
    idle = set(rates)
    for name, weight in weights.trained(backbone.model).items():
        parts = [part for part in backbone.anatomy.parts_of(name) if part in rates]
        groups[rates[parts[-1]] if parts else settings.lr][name] = weight
        idle -= set(parts)
    if idle:
        raise UserError(f"optimizer.part_lr.{min(idle)} is set, but that part is not trained. Add it to lora.parts.")
    return groups


class Optimization:
    """An optimizer with its schedule. `extra` are weights outside the model, such as a loss's, which never decay."""

    def __init__(
        self,
        groups: Mapping[float, Weights],
        extra: Weights,
        settings: OptimizerSettings,
        schedule: SchedulerSettings,
        steps: int,
        warmup: int | None = None,
        *,
        higher_is_better: bool | None = None,
    ) -> None:
        """`higher_is_better` is None until the task has said which score ranks checkpoints."""
        self._names = [name for group in (*groups.values(), extra) for name in group]
        self._first_share = next(iter(groups)) / settings.lr
        listed: list[dict[str, Any]] = [{"params": list(group.values()), "lr": lr} for lr, group in groups.items()]
        listed += [{"params": list(extra.values()), "weight_decay": 0.0}] if extra else []
        self.optimizer = user_code.instantiate(settings.component, "optimizer", listed, weight_decay=0.0)
        _check_optimizer(self.optimizer, settings)
        for group in self.optimizer.param_groups[: len(groups)] if not settings.weight_decay else ():
            group |= {"weight_decay": 0.0} if "weight_decay" in group else {}  # a default that its signature hides
        warmup = settings.warmup_steps(steps) if warmup is None else warmup
        self.scheduler: Any
        if schedule.target:
            known: dict[str, Any] = {**dict.fromkeys(RUN_LENGTH, steps), WARMUP_STEPS: warmup}
            target, mode = user_code.load(schedule.target, "scheduler._target_"), "max" if higher_is_better else "min"
            known |= {"mode": mode} if isinstance(target, type) and issubclass(target, ReduceLROnPlateau) else {}
            self.scheduler = user_code.instantiate(schedule.component, "scheduler", self.optimizer, **known)
            _check_scheduler(self.scheduler, schedule)
            if higher_is_better is not None and self.follows_validation and self.scheduler.mode != mode:
                raise UserError(
                    f"{schedule.target} watches the score that ranks checkpoints in the mode {self.scheduler.mode}, "
                    f"so it would lower the rate as that improves. Set scheduler.mode={mode}."
                )
        else:
            self.scheduler = LambdaLR(self.optimizer, partial(lr_factor, schedule, warmup, steps))

    @property
    def lr(self) -> float:
        """Of the weights that have no rate of their own."""
        return float(self.optimizer.param_groups[0]["lr"]) / self._first_share

    @property
    def follows_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def advance_schedule(self) -> None:
        """After every batch, also one that gave no update."""
        if not self.follows_validation:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state goes by the weights' names, so that the file says whose each tensor is."""
        state = self.optimizer.state_dict()
        named = {self._names[index]: each for index, each in state["state"].items()}
        return {"optimizer": state | {"state": named}, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        """A checkpoint of format 1 has AdamW's moments alone: its schedule follows from the step."""
        places = {name: index for index, name in enumerate(self._names)}
        indexed = {places[name]: each for name, each in state["optimizer"]["state"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | state["optimizer"] | {"state": indexed})
        if "scheduler" in state:
            self.scheduler.load_state_dict(state["scheduler"])
        else:
            for _ in range(step):
                self.advance_schedule()


def clip(parameters: Sequence[nn.Parameter], limit: float | None) -> float:
    """Returns the gradient's norm before clipping."""
    return float(torch.nn.utils.clip_grad_norm_(parameters, limit or math.inf))


def _check_optimizer(optimizer: Any, settings: OptimizerSettings) -> None:
    name = f"optimizer._target_={settings.target}"
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"{name} gives a {type(optimizer).__name__}. Name a torch.optim.Optimizer.")
    closure = user_code.parameters_of(optimizer.step).get("closure")
    if closure and closure.default is closure.empty:
        raise UserError(f"{name} needs a closure, but a step's gradient is computed once, in passes. Choose another.")
    if callable(getattr(optimizer, "eval", None)):
        raise UserError(
            f"{name} keeps other weights for evaluation than for training, so checkpoints and scores would be of the "
            "wrong ones. Choose another."
        )


def _check_scheduler(scheduler: Any, settings: SchedulerSettings) -> None:
    if not all(hasattr(scheduler, name) for name in ("optimizer", "step", "state_dict", "load_state_dict")):
        raise UserError(
            f"scheduler._target_={settings.target} gives a {type(scheduler).__name__}. Name a "
            "torch.optim.lr_scheduler.LRScheduler, or a function that makes one from the optimizer."
        )
