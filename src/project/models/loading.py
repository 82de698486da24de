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
from project.models.generator import Generator
from project.models.settings import DtypeName, Manifest
from project.models.source import find_source

Device = str | torch.device | None
Dtype = str | torch.dtype | None


def load(path: str | os.PathLike[str], device: Device, dtype: Dtype) -> Embedder | Generator:
    folder = folders.find_model(path)
    manifest = Manifest.read(folder)
    backbone = load_backbone(manifest, folder, device, dtype)
    if manifest.max_new_tokens:
        return Generator(backbone, manifest.max_new_tokens)
    assert manifest.readout is not None
    return Embedder(backbone, manifest.readout)


def load_backbone(manifest: Manifest, folder: Path | None, device: Device, dtype: Dtype) -> Backbone:
    """With no folder, the untuned model."""
    if folder and manifest.revision is None and not Path(manifest.base_model).is_dir():
        raise UserError(
            f"{folder} was tuned from {manifest.base_model}, which is not there. "
            f"Put it back, or set base_model in {folder / folders.MANIFEST} to where it is now."
        )
    target = torch.device(device) if device is not None else hardware.default_device()
    source = find_source(manifest.base_model, manifest.model_profile, manifest.revision)
    backbone = Backbone(source, manifest.model_profile, manifest.collator, _dtype(dtype, manifest, target))
    if folder:
        backbone.load(folder)
    return backbone.to(target).eval()


def _dtype(asked: Dtype, manifest: Manifest, device: torch.device) -> torch.dtype:
    if asked is None:
        half_is_slow = manifest.dtype == "float16" and device.type != "cuda"
        emulated = manifest.dtype == "bfloat16" and hardware.fastest_dtype(device) != torch.bfloat16
        return torch.float32 if half_is_slow or emulated else getattr(torch, manifest.dtype)
    name = hardware.dtype_name(asked) if isinstance(asked, torch.dtype) else asked
    if name not in get_args(DtypeName):
        raise UserError(f"dtype is {asked!r}. Choose one of {', '.join(get_args(DtypeName))}.")
    return getattr(torch, name)
