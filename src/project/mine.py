"""`python -m project.mine`: add hard negatives to a file of pairs."""

from omegaconf import DictConfig

from project.cli.command import run_command
from project.runs.composition import model_arguments, model_command_config
from project.runs.mining import MineConfig, mine


def main(composed: DictConfig) -> None:
    mine(model_command_config(composed, MineConfig, "embedding"), model_arguments())


if __name__ == "__main__":
    run_command(main, "mine")
