"""Finding a base model, on disk or on the Hub, before anything heavy is imported."""

import json
from dataclasses import dataclass
from pathlib import Path

from project.errors import UserError
from project.models.settings import Profile


@dataclass(frozen=True)
class Source:
    path: str
    """An absolute folder, or a Hub name."""
    revision: str | None = None


def find_source(path: str, profile: Profile, revision: str | None = None) -> Source:
    """Pins a Hub model to its commit, and checks that the checkpoint is of the profile's family."""
    folder = Path(path).expanduser()
    if folder.exists():
        source, config = Source(str(folder.resolve())), folder / "config.json"
    else:
        config = _download_config(path, revision)
        source = Source(path, config.parent.name)  # the Hub's cache keeps each commit in a folder of its name
    try:
        model_type = json.loads(config.read_bytes())["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} has no config.json with a model_type. Set backbone.path to a folder that save_pretrained wrote."
        ) from error
    if model_type not in profile.model_types:
        raise UserError(
            f"{path} is a {model_type} model, but the chosen backbone is for {' and '.join(profile.model_types)}. "
            "Set backbone= to the checkpoint's family; --help lists them."
        )
    return source


def _download_config(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except HFValidationError as error:
        raise UserError(f"The model folder {name} does not exist. Check backbone.path.") from error
    except Exception as error:  # the Hub's client has no base class for refusals, time-outs and being offline
        raise download_error(name, error) from error


def download_error(name: str, error: Exception) -> UserError:
    cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    return UserError(
        f"{name} is not a folder, and can't be downloaded from the Hugging Face Hub ({cause}). "
        "Check the name and your connection, set HF_TOKEN if it is gated, or set backbone.path to a local copy."
    )
