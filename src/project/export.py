"""`python -m project.export`: write one standalone folder that stock libraries load."""

from omegaconf import DictConfig

from project.cli.command import run_command
from project.runs.composition import model_command_config
from project.runs.exporting import ExportConfig, export


def main(composed: DictConfig) -> None:
    export(model_command_config(composed, ExportConfig))


if __name__ == "__main__":
    run_command(main, "export")
