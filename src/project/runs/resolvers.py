"""The functions that our YAML files call. `--help` needs them, so nothing slow is imported here."""

import os
from pathlib import Path

from omegaconf import OmegaConf

import project.data


def register_resolvers() -> None:
    sets = Path(project.data.__file__).parent / "sets"
    OmegaConf.register_new_resolver("embedded_set", lambda name: str(sets / name), replace=True)
    OmegaConf.register_new_resolver(
        "unless_set", lambda other, value: value if other in (None, -1) else None, replace=True
    )
    OmegaConf.register_new_resolver("random_suffix", lambda: os.urandom(2).hex(), use_cache=True, replace=True)
