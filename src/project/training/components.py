"""The user's callbacks, loggers, optimizer, scheduler and loss: built, or tried out, before a model loads."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import Logger

from project.config.schema import RunConfig
from project.core import terminal, user_code
from project.core.errors import UserError
from project.runs.training_state import check_storable
from project.tasks.losses import build_loss
from project.tasks.module import TaskModule
from project.tasks.optim import Optimization

_REFUSED: dict[tuple[type, ...], str] = {
    (stock.Checkpoint,): "would pickle the whole model beside the run's own checkpoints. Use merge.top_k and "
    "trainer.checkpoint_minutes",
    (stock.StochasticWeightAveraging, stock.WeightAveraging): "swaps in weights that the run's checkpoints know "
    "nothing of. merge=linear averages the top checkpoints",
    (stock.BaseFinetuning, stock.ModelPruning): "changes which weights are trained, which a checkpoint fixes at the "
    "start. Use lora.parts and lora.last_layers",
    (stock.GradientAccumulationScheduler, stock.BatchSizeFinder): "changes the batches, which follow from the step. "
    "data.batch_size is the whole batch, and passes are sized for you",
    (stock.LearningRateFinder,): "trains and rewinds through Lightning's own checkpoints. Sweep over optimizer.lr",
    (stock.ProgressBar,): "would draw over the run's own progress bar. Remove it",
}
_NEVER_CALLED = ("on_save_checkpoint", "on_load_checkpoint", "on_before_backward", "on_before_zero_grad")


def build_callbacks(config: RunConfig, module: TaskModule | None = None) -> dict[str, Callback]:
    """With no module they are only tried out, since which score ranks checkpoints is not known yet."""
    callbacks = {}
    for name, component in config.callbacks.items():
        key, target = f"callbacks.{name}", component[user_code.TARGET]
        _refuse_harmful(key, user_code.load(target))  # some can't even be built without further arguments
        callback = callbacks[name] = _built(_watching(component, module), key, Callback)
        _refuse_harmful(key, type(callback))
        if not module and (
            unused := [hook for hook in _NEVER_CALLED if getattr(type(callback), hook) is not getattr(Callback, hook)]
        ):
            terminal.warn(
                f"{key} has {' and '.join(unused)}, which a run never calls. State is saved through state_dict and "
                "load_state_dict, and on_before_optimizer_step sees the gradient."
            )
        check_storable(callback.state_dict(), key)
    return callbacks


def callbacks_may_read_weights(config: RunConfig) -> bool:
    """Any may, but the two that conf/callbacks offers."""
    targets = (user_code.load(component[user_code.TARGET]) for component in config.callbacks.values())
    return any(target not in (stock.EarlyStopping, stock.LearningRateMonitor) for target in targets)


def build_loggers(config: RunConfig, folder: Path) -> list[Logger]:
    return [_built(each, f"logger.{name}", Logger, save_dir=str(folder)) for name, each in config.logger.items()]


def try_optimizer_and_loss(config: RunConfig, steps: int, device: torch.device) -> None:
    """One step on a stand-in weight, so that a mistake is found now, and not at the first save."""
    if loss := getattr(config.task, "loss", None):
        build_loss(loss)
    if not (config.optimizer.target or config.scheduler.target):
        return
    weight = torch.nn.Parameter(torch.ones(8, 8, device=device))
    weight.grad = torch.ones_like(weight)
    tried = Optimization({config.optimizer.lr: {"weight": weight}}, {}, config.optimizer, config.scheduler, steps)
    for key, work in (("optimizer", tried.optimizer.step), ("scheduler", tried.advance_schedule)):
        try:
            work()
        except Exception as error:  # the user's code may raise anything
            target = getattr(config, key).target
            raise UserError(
                f"{key}._target_={target} can't take a step with no arguments ({user_code.describe(error)}). Choose "
                "another, or correct it."
            ) from error
    check_storable(tried.state_dict(), "")


def _watching(component: dict[str, Any], module: TaskModule | None) -> dict[str, Any]:
    """Unless it is told otherwise, EarlyStopping watches the score that ranks checkpoints, and in its direction."""
    target = user_code.load(component[user_code.TARGET])
    if not (isinstance(target, type) and issubclass(target, stock.EarlyStopping)):
        return component
    own = f"val/{module.metric if module else 'score'}"
    monitor = component.get("monitor") or own
    if module and monitor != own and not component.get("mode") and "loss" not in monitor:
        raise UserError(
            f"EarlyStopping watches {monitor}, which may be meant to rise or to fall. Set its mode to max or min."
        )
    direction = "max" if module and monitor == own and module.higher_is_better else "min"
    return component | {"monitor": monitor, "mode": component.get("mode") or direction}


def _built(component: dict[str, Any], key: str, kind: type, **if_accepted: Any) -> Any:
    built = user_code.instantiate(component, key, **if_accepted)
    if not isinstance(built, kind):
        raise UserError(
            f"{key}._target_={component[user_code.TARGET]} gives a {type(built).__name__}. Name a subclass of "
            f"{kind.__name__} from lightning.pytorch."
        )
    return built


def _refuse_harmful(key: str, target: Any) -> None:
    for classes, reason in _REFUSED.items():
        if isinstance(target, type) and issubclass(target, classes):
            raise UserError(f"{key} can't be used: {target.__name__} {reason}.")
