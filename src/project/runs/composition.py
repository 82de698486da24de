"""From what Hydra composed to a checked `RunConfig`."""

import os
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from project.data.splits import EMBEDDED_SETS
from project.errors import UserError
from project.runs.config import RunConfig

DEMO = "experiment@_global_"
"""The slot in the defaults list for a demo's overlay. It comes before the user's own `experiment`, which so wins."""
_ALWAYS_NAMED = ("task", "backbone", "merge")


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("embedded_set", lambda name: str(EMBEDDED_SETS / name), replace=True)
    OmegaConf.register_new_resolver(
        "unless_set", lambda other, value: value if other in (None, -1) else None, replace=True
    )
    OmegaConf.register_new_resolver("random_suffix", lambda: os.urandom(2).hex(), use_cache=True, replace=True)


def run_config(composed: DictConfig) -> RunConfig:
    """Call inside a Hydra job. With no `data.path`, the config is composed again with the task's demo."""
    job = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(job.overrides.task)  # as typed; reading them would resolve `${…}`
    choices = {group: str(option) for group, option in job.runtime.choices.items() if option and "hydra" not in group}
    typed = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    if {"merge", "merge_strategy"} <= typed.keys() and choices["merge"] != choices["merge_strategy"]:
        raise UserError(
            f"merge={choices['merge']} and merge_strategy={choices['merge_strategy']} both pick the strategy, "
            "and they differ. Give one of them."
        )
    choices["merge"] = choices["merge_strategy"]
    try:
        if composed.data.path is None:
            choices["demo"] = f"{composed.task.name}_demo"
            composed = hydra.compose(job.job.config_name, [*overrides, f"{DEMO}={choices['demo']}"])
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}. Give it a plain value.") from error
    if values["data"]["path"] is None:
        raise UserError("data.path is null. Give it a file or a folder, or leave it out to run the demo.")
    named = [key for key in typed if key in choices and key not in (*_ALWAYS_NAMED, "merge_strategy")]
    name = " ".join(["-".join(choices[group] for group in _ALWAYS_NAMED), *(f"{key}={typed[key]}" for key in named)])
    return RunConfig.parse({**values, "name": name, "choices": choices})
