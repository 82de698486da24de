"""Tune a vision-language model, merge its best checkpoints, and compare the runs.

`load` and the module `project.profiles` are the whole Python interface. The rest is internal, and may change.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os

    import torch

__all__ = ["load"]


def load(
    model: str | os.PathLike[str],
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    trust_remote_code: bool = False,
) -> Any:
    """Loads a run's folder, one of its checkpoints, its merged adapter, or an export.

    An embedder has `encode_query(items)` and `encode_document(items)`; a distilled model has `generate(items)`.
    `device` defaults to a GPU if there is one. `dtype` defaults to the one that the run was scored in, or to float32
    where the hardware would only emulate that. A base model that brings its own code needs `trust_remote_code`.
    """
    from project.models import loading  # torch takes seconds to import, and `--help` must not wait for it

    return loading.load(model, device, dtype, trust_remote_code)
