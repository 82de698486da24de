"""Starting a run from a tuned model, which is folded into a standalone base for the new weights."""

from pathlib import Path

import torch

from project import folders, terminal
from project.models.choice import Choice
from project.models.settings import Manifest
from project.models.source import find_source
from project.models.standalone import save_standalone
from project.runs.config import RunConfig
from project.tasks import ranks


def fold_start(config: RunConfig, start: Path, dtype: torch.dtype) -> None:
    """Writes the run's `start/`, unless it has one. Every rank calls this."""
    if config.model and ranks.is_first() and not start.exists():
        with terminal.progress("Folding in the model to start from", None), folders.writing(start) as draft:
            save_standalone(_choice(config, config.model), dtype, draft)
    ranks.gather(None)


def _choice(config: RunConfig, model: Path) -> Choice:
    backbone = config.backbone
    if (model / folders.MANIFEST).is_file():
        return Choice.of_folder(model, trust_remote_code=backbone.trust_remote_code)
    profile = config.model_profile
    source = find_source(backbone.path, profile, backbone.revision, trust_remote_code=backbone.trust_remote_code)
    manifest = Manifest.describing(source, profile, config.collator, config.task.model_dump(), "float32")
    return Choice(manifest, source, model)
