"""The settings that every task has: its name, and the `optimizer` and `scheduler` config groups."""

import difflib
import math
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from project.core.settings import Settings
from project.core.user_code import TARGET, with_absolute_targets
from project.models.profiles.profile import Part

_Decay = Annotated[float, Field(ge=0, lt=1)]
_Share = Annotated[float, Field(ge=0, le=1)]
RUN_LENGTH = ("T_max", "total_steps", "total_iters", "num_training_steps")
"""What schedulers of torch and transformers call the number of steps."""


class TaskSettings(Settings):
    """The keys under `task`. A subclass adds its own, as pydantic fields with defaults."""

    name: str

    def code(self) -> dict[str, str]:
        """The user's functions that these settings name, by key. Those under a `_target_` are found without this."""
        return {}

    def first_changed(self, *keys: str) -> str | None:
        """The first of `keys` that is not at its default."""
        return next((key for key in keys if getattr(self, key) != type(self).model_fields[key].default), None)

    def refuse_beside_loss(self, *keys: str) -> None:
        """For a validator: `keys` set up the task's own loss, so they would do nothing beside `task.loss`."""
        if getattr(self, "loss", None) and (idle := self.first_changed(*keys)):
            raise ValueError(
                f"task.{idle} sets up the built-in loss, which task.loss replaces. Remove it, and give your loss "
                "its arguments as task.loss.NAME=…."
            )


class _Replaceable(Settings):
    """Ours, unless it has a `_target_`, which then gets every key that is not a field."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    target: Annotated[str | None, Field(alias=TARGET)] = None

    @model_validator(mode="before")
    @classmethod
    def _whole_paths(cls, values: Any) -> Any:
        return with_absolute_targets(values)

    def _refuse_unknown(self, group: str) -> None:
        for key in () if self.target else self.model_extra or ():
            near = difflib.get_close_matches(key, type(self).model_fields, n=1, cutoff=0.7)
            hint = f"Did you mean {group}.{near[0]}?" if near else f"It needs a {group}.{TARGET} that takes it."
            raise ValueError(f"{group}.{key} is not a setting. {hint}")


class OptimizerSettings(_Replaceable):
    lr: PositiveFloat = 3e-4
    part_lr: dict[Part, PositiveFloat | None] = {}  # noqa: RUF012 (pydantic copies defaults)
    betas: tuple[_Decay, ...] | None = None
    eps: PositiveFloat | tuple[float | None, ...] | None = None
    weight_decay: NonNegativeFloat = 0
    warmup_ratio: _Share = 0.1
    max_grad_norm: PositiveFloat | None = 1.0

    @model_validator(mode="before")
    @classmethod
    def _adamw_defaults(cls, values: Any) -> Any:
        """Another optimizer keeps its own."""
        if not isinstance(values, dict) or values.get(TARGET):
            return values
        usual = {"betas": (0.9, 0.999), "eps": 1e-8}
        return values | {key: value for key, value in usual.items() if values.get(key) is None}

    @model_validator(mode="after")
    def _known_keys(self) -> Self:
        self._refuse_unknown("optimizer")
        if not self.target and (len(self.betas or ()) != 2 or isinstance(self.eps, tuple)):
            raise ValueError("AdamW takes two optimizer.betas and one optimizer.eps. Correct them.")
        return self

    @property
    def component(self) -> dict[str, Any]:
        own = self.model_dump(include={"lr", "betas", "eps"}, exclude_none=True)
        own |= {"weight_decay": self.weight_decay} if self.weight_decay else {}
        return own | ({TARGET: self.target, **(self.model_extra or {})} if self.target else _ADAMW)

    def warmup_steps(self, steps: int) -> int:
        return math.ceil(self.warmup_ratio * steps)


_ADAMW = {TARGET: "torch.optim.AdamW", "fused": True}


class SchedulerSettings(_Replaceable):
    name: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    decay_ratio: _Share | None = None

    @model_validator(mode="after")
    def _known_keys(self) -> Self:
        self._refuse_unknown("scheduler")
        if self.target and self.name != "linear":
            raise ValueError(f"scheduler={self.name} and scheduler.{TARGET} both pick the schedule. Give one of them.")
        if (self.decay_ratio is not None) != (self.name == "wsd"):
            raise ValueError("scheduler.decay_ratio goes with scheduler=wsd, and with no other. Set both or neither.")
        return self

    def decay_steps(self, warmup: int, steps: int) -> int:
        """How many of a run's last steps the rate falls over, in one of our own schedules."""
        if self.name == "constant":
            return 0
        return steps - warmup if self.decay_ratio is None else min(steps - warmup, math.ceil(self.decay_ratio * steps))

    @property
    def component(self) -> dict[str, Any]:
        return {TARGET: self.target, **(self.model_extra or {})}
