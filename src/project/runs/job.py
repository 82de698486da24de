"""One job from config to result. All that can be checked without torch is checked first."""

from pathlib import Path
from typing import Any

from project import terminal
from project.data.pairs import PAIR_FORMATS
from project.data.splits import Splits, read_splits
from project.errors import UserError
from project.models.source import find_source
from project.runs import summary, tracking_uri
from project.runs.config import CONFIG, RunConfig
from project.runs.result import Result


def run_job(config: RunConfig, folder: Path) -> Result:
    if (folder / CONFIG).exists():
        raise UserError(f"{folder} holds a run already, and it won't be overwritten. Set another hydra.run.dir.")
    tracking_uri.resolve(config.tracking.uri)
    splits = read_data(config)
    source = find_source(config.backbone.path, config.model_profile)
    config = config.model_copy(update={"backbone": config.backbone.model_copy(update={"path": source.path})})
    summary.announce(config, splits, folder)
    with terminal.progress("Loading libraries", None):
        from project.runs.training import train
    result = train(config, folder, splits, source)
    summary.conclude(config, result, folder)
    return result


def read_data(config: RunConfig) -> Splits[Any]:
    splits = read_splits(config.data, PAIR_FORMATS)
    documents = {item for pair in splits.train for item in pair.items[1:]}
    alone = config.data.batch_size == 1 and not any(pair.negatives for pair in splits.train)
    if alone or len(documents) < 2:
        raise UserError(
            "No query would ever meet a negative, so nothing could be learned. Use data.batch_size=2 or more with "
            "rows whose positives differ, or add hard negatives."
        )
    return splits
