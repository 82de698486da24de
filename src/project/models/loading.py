"""A model folder to an object that is ready to use."""

import os
from pathlib import Path
from typing import get_args

import torch

from project import folders
from project.errors import UserError
from project.models import hardware
from project.models.backbone import Backbone
from project.models.embedder import Embedder
from project.models.settings import DtypeName, Manifest
from project.models.source import find_source


def load(path: str | os.PathLike[str], device: str | torch.device | None, dtype: str | torch.dtype | None) -> Embedder:
    folder = folders.find_model(path)
    manifest = Manifest.read(folder)
    if manifest.revision is None and not Path(manifest.base_model).is_dir():
        raise UserError(
            f"{folder} was tuned from {manifest.base_model}, which is not there. "
            f"Put it back, or set base_model in {folder / folders.MANIFEST} to where it is now."
        )
    target = torch.device(device) if device is not None else hardware.default_device()
    source = find_source(manifest.base_model, manifest.model_profile, manifest.revision)
    backbone = Backbone(source, manifest.model_profile, manifest.collator, _dtype(dtype, manifest, target))
    backbone.load(folder)
    return Embedder(backbone.to(target), manifest.readout)


def _dtype(asked: str | torch.dtype | None, manifest: Manifest, device: torch.device) -> torch.dtype:
    if asked is None:
        half_is_slow = device.type != "cuda" if manifest.dtype == "float16" else False
        emulated = manifest.dtype == "bfloat16" and hardware.fastest_dtype(device) != torch.bfloat16
        return torch.float32 if half_is_slow or emulated else getattr(torch, manifest.dtype)
    name = hardware.dtype_name(asked) if isinstance(asked, torch.dtype) else asked
    if name not in get_args(DtypeName):
        raise UserError(f"dtype is {asked!r}. Choose one of {', '.join(get_args(DtypeName))}.")
    return getattr(torch, name)
