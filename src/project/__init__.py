"""Tune a vision-language model, merge its best checkpoints, and compare the runs.

`load` is the whole Python interface. The modules below this one are internal, and may change.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os

    import torch

__all__ = ["load"]


def load(
    model: str | os.PathLike[str], device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> Any:
    """Loads a run's folder, one of its checkpoints, or its merged adapter.

    An embedder has `encode_query(items)` and `encode_document(items)`; a distilled model has `generate(items)`.
    `device` defaults to a GPU if there is one. `dtype` defaults to the one that the run was scored in, or to float32
    where the hardware would only emulate that.
    """
    from project.models import loading  # torch takes seconds to import, and `--help` must not wait for it

    return loading.load(model, device, dtype)
