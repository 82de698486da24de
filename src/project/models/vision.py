"""Images to features: a stage of its own, so that a frozen vision tower sees each image once."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from project.data.collator import Collator, PreparedImage, stack
from project.data.loader import chunked

_CPU_CHUNK = 8
"""Images a pass. With more, the tower's activations outgrow the processor's cache, and each image takes longer."""


def image_features(model: Any, collator: Collator, images: Sequence[PreparedImage]) -> list[Tensor]:
    """(tokens, width) for each image: from the collator's store if it is there, and otherwise encoded, once."""
    store = collator.store
    found: dict[str, Tensor] = {}
    alike = defaultdict(list)
    for digest, image in {image.picture.digest: image for image in images}.items():
        if store and (stored := store.features(digest)) is not None:
            found[digest] = stored.to(model.device)
            continue
        pixels = image.pixels or collator.process(image.picture).pixels or {}
        alike[tuple(array.shape[1:] for array in pixels.values())].append((image, pixels))
    size = _CPU_CHUNK if model.device.type == "cpu" else len(images)
    for group in (chunk for images_alike in alike.values() for chunk in chunked(images_alike, size)):
        inputs = stack([pixels | image.metadata for image, pixels in group])
        output = model.base_model.get_image_features(**to_device(inputs, model.device), return_dict=True)
        for (image, _), features in zip(group, output.pooler_output, strict=True):
            found[image.picture.digest] = features
            if store:
                store.add(image.picture.digest, image.layout, features)
    return [found[image.picture.digest] for image in images]


def weights_digest(weights: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def to_device(inputs: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    return {name: tensor.to(device) for name, tensor in inputs.items()}
