"""The `backbone`, `model_profile` and `lora` config groups, and the manifest of a model folder."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from project import folders
from project.data.settings import AbsolutePath, CollatorSettings
from project.errors import UserError
from project.settings import Settings, describe

Part = Literal["language_model", "vision_tower", "projector"]
Pooling = Literal["last", "mean", "cls"]
DtypeName = Literal["float32", "bfloat16", "float16"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def absolute_if_local(name: str) -> str:
    """A folder's whole path, so that a stored config means the same from anywhere; a Hub name as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if os.path.isdir(folder) else name  # noqa: PTH112 (never raises)


class BackboneSettings(Settings):
    path: Annotated[str, Field(min_length=1), AfterValidator(absolute_if_local)]
    gradient_checkpointing: bool = False
    feature_cache_gb: NonNegativeFloat = 16
    feature_cache_dir: AbsolutePath | None = None


class Profile(Settings):
    """Where a family's parts are, as paths in the module tree. One part may lie inside another."""

    model_types: tuple[str, ...]
    language_model: str
    vision_tower: str | None = None
    projector: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()

    def paths(self) -> dict[str, Part]:
        paths: dict[str, Part] = {self.language_model: "language_model"}
        if self.vision_tower:
            paths[self.vision_tower] = "vision_tower"
        return paths | dict.fromkeys(self.projector, "projector")

    def part_of(self, name: str) -> Part | None:
        """The innermost part that holds a module or parameter."""
        paths = self.paths()
        holders = [path for path in paths if f"{name}.".startswith(f"{path}.")]
        return paths[max(holders, key=len)] if holders else None


class LoraSettings(Settings):
    """With no rank, the full weights of `parts` are tuned."""

    r: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    parts: Annotated[tuple[Part, ...], BeforeValidator(_listed), Field(min_length=1)] = ("language_model",)

    @model_validator(mode="after")
    def _rank_goes_with_alpha(self) -> Self:
        if (self.r is None) != (self.alpha is None):
            raise ValueError("lora.r and lora.alpha go together. Set both, or tune full weights with lora=none.")
        return self


class Readout(Settings):
    """How an item becomes a vector."""

    pooling: Pooling = "last"
    query_instruction: str = ""
    document_instruction: str = ""


class Manifest(Settings):
    """All that is needed to use a model folder's weights. It is plain data, and names no code."""

    task: Literal["embedding", "opsd"]
    base_model: str
    revision: str | None
    """The Hub commit of the base model; a local folder has none."""
    dtype: DtypeName
    model_profile: Profile
    collator: CollatorSettings
    readout: Readout | None = None
    """An embedder has this, and a distilled model has `max_new_tokens`."""
    max_new_tokens: PositiveInt | None = None

    @model_validator(mode="after")
    def _says_how_to_be_used(self) -> Self:
        if (self.readout is None, self.max_new_tokens is None) != (self.task == "opsd", self.task == "embedding"):
            raise ValueError("An embedding model needs readout alone, and an opsd model max_new_tokens alone.")
        return self

    def write(self, folder: Path) -> None:
        folders.write_json(folder / folders.MANIFEST, self.model_dump(mode="json"))

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / folders.MANIFEST
        try:
            return cls.model_validate(folders.read_json(file))
        except ValidationError as error:
            raise UserError(f"{file} is damaged: {describe(error)} Restore it from a copy.") from error
