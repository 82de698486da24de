"""`python -m project.train`: train, merge the top checkpoints, score, and log to MLflow."""

from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from project.cli.command import run_command
from project.runs.composition import run_config
from project.runs.job import run_job


def main(composed: DictConfig) -> float:
    """Returns the chosen model's validation score, for Hydra's sweepers to optimise."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    try:
        return run_job(run_config(composed), folder).validation_score
    finally:
        with suppress(OSError):  # Hydra made the folder; it goes only if a mistake left it empty
            folder.rmdir()


if __name__ == "__main__":
    run_command(main, "train")
