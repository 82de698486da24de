"""One job from config to result. All that can be checked without torch is checked first."""

from pathlib import Path

from project import terminal
from project.errors import UserError
from project.runs import summary, tracking_uri
from project.runs.config import CONFIG, RunConfig
from project.runs.inputs import find_inputs
from project.runs.result import Result


def run_job(config: RunConfig, folder: Path) -> Result:
    if (folder / CONFIG).exists():
        raise UserError(f"{folder} holds a run already, and it won't be overwritten. Set another hydra.run.dir.")
    tracking_uri.resolve(config.tracking.uri)
    inputs = find_inputs(config)
    config = config.model_copy(update={"backbone": config.backbone.model_copy(update={"path": inputs.model.path})})
    summary.announce(config, inputs.splits, folder)
    with terminal.progress("Loading libraries", None):
        from project.runs.training import train
    result = train(config, folder, inputs)
    summary.conclude(config, result, folder)
    return result
