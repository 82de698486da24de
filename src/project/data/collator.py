"""Items to model inputs, in two stages: each item is prepared alone, and any list of those is padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from project.data.feature_store import FeatureStore, Layout
from project.data.images import Picture
from project.data.rows import Item
from project.data.template import Template
from project.errors import UserError

_TOKEN_TYPES = "mm_token_type_ids"


@dataclass(frozen=True, eq=False)
class PreparedImage:
    picture: Picture
    layout: Layout
    pixels: dict[str, np.ndarray] | None
    """`None` when the feature store has this image."""

    @property
    def metadata(self) -> dict[str, np.ndarray]:
        """What both the vision tower and the language model are told about the image, such as its grid."""
        return {name: array for name, array in self.layout.items() if name not in ("input_ids", _TOKEN_TYPES)}


@dataclass(frozen=True, eq=False)
class Prepared:
    """One item as the model will see it. It holds arrays, not tensors, which would each cost a worker an open file."""

    item: Item
    """What is left of the item at `max_length`."""
    was_cut: bool
    ids: tuple[int, ...]
    token_types: tuple[int, ...]
    images: tuple[PreparedImage, ...]


class Collator:
    """The one path from items to tensors, for training, evaluation and a loaded model alike."""

    def __init__(self, processor: Any, max_length: int) -> None:
        self._processor = processor
        self._template = Template(processor)
        self.tokenizer = self._template.tokenizer
        self.max_length = max_length
        self.store: FeatureStore | None = None

    @property
    def preprocessing(self) -> str:
        """All the settings that bear on how an image is prepared."""
        return self._processor.to_json_string() + self._processor.image_processor.to_json_string()

    def prepare(self, item: Item, instruction: str = "") -> Prepared:
        """The item and then the instruction, as one user turn. Only the item's own text is ever cut, from its end."""
        images = tuple(self._image(picture) for picture in item.pictures)
        room = self.max_length - sum(image.layout["input_ids"].size for image in images)
        kept, runs = item, self._tokenise(item, instruction)
        if sum(map(len, runs)) > room:
            kept = self._longest_start(item, instruction, room)
            runs = self._tokenise(kept, instruction)
        ids, types = list(runs[0]), [0] * len(runs[0])
        for image, run in zip(images, runs[1:], strict=True):
            span = image.layout["input_ids"]
            ids += span[0].tolist() + run
            types += image.layout.get(_TOKEN_TYPES, np.zeros_like(span))[0].tolist() + [0] * len(run)
        return Prepared(kept, kept != item, tuple(ids), tuple(types), images)

    def process(self, picture: Picture) -> PreparedImage:
        """Runs the processor on one image, so that there is never a doubt which pixels are whose."""
        if not self._template.image_token:
            raise UserError(f"The backbone reads text only, but the data has {picture.name}. Choose a vision backbone.")
        image = picture.decode()
        try:
            output = self._processor(
                text=[self._template.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt"
            )
        except ValueError as error:
            raise UserError(f"The backbone can't take {picture.name} ({error}). Crop or replace it.") from error
        arrays = {name: tensor.numpy() for name, tensor in output.items() if name != "attention_mask"}
        pixels = {name: arrays.pop(name) for name in list(arrays) if name.startswith("pixel_")}
        return PreparedImage(picture, arrays, pixels)

    def pad(self, items: Sequence[Prepared], side: Literal["left", "right"] = "right") -> dict[str, Tensor]:
        """Every model input but the images' features. The mask comes from lengths, since a pad id may be a real one."""

        def padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

        inputs = {
            "input_ids": padded([item.ids for item in items], self.tokenizer.pad_token_id or 0),
            "attention_mask": padded([[1] * len(item.ids) for item in items], 0),
        }
        images = [image for item in items for image in item.images]
        if images:
            inputs |= stack([image.metadata for image in images])
            if _TOKEN_TYPES in images[0].layout:
                inputs[_TOKEN_TYPES] = padded([item.token_types for item in items], 0)
        return inputs

    def _image(self, picture: Picture) -> PreparedImage:
        layout = self.store.layout(picture.digest) if self.store else None
        return PreparedImage(picture, layout, None) if layout else self.process(picture)

    def _tokenise(self, item: Item, instruction: str) -> list[list[int]]:
        gap = "\n" if instruction and item.parts and isinstance(item.parts[-1], str) else ""
        parts = Item.of(*item.parts, gap, instruction).parts
        return self._template.tokenise([part if isinstance(part, str) else None for part in parts])

    def _longest_start(self, item: Item, instruction: str, room: int) -> Item:
        def length(characters: int) -> int:
            return sum(map(len, self._tokenise(_start_of(item, characters), instruction)))

        fits, too_long = min(1, len(item.text)), len(item.text)
        if (least := length(fits)) > room:
            what, fix = "The template", "Raise collator.max_length"
            if item.pictures:
                what, fix = f"The template with {item.pictures[0].name}", f"{fix}, or lower collator.image_size"
            raise UserError(
                f"{what} takes {least + self.max_length - room} tokens, and collator.max_length is {self.max_length}. "
                f"{fix}."
            )
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            fits, too_long = (middle, too_long) if length(middle) <= room else (fits, middle)
        return _start_of(item, fits)


def stack(inputs: Sequence[dict[str, np.ndarray]]) -> dict[str, Tensor]:
    """Joins the processor's outputs for several images along the first axis."""
    return {name: torch.from_numpy(np.concatenate([arrays[name] for arrays in inputs])) for name in inputs[0]}


def _start_of(item: Item, characters: int) -> Item:
    """All the pictures, and the first characters of the text."""
    parts: list[str | Picture] = []
    for part in item.parts:
        if isinstance(part, str):
            part, characters = part[:characters], max(0, characters - len(part))
        parts.append(part)
    return Item.of(*parts)
