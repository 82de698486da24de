"""A base model with its collator and trained weights: prepared items in, hidden states out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
import transformers
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from project.data.collator import Collator, Prepared
from project.data.feature_store import FeatureStore
from project.data.images import Picture
from project.data.rows import Item, digest_of
from project.data.settings import CollatorSettings
from project.models import pretrained, vision, weights
from project.models.settings import LoraSettings, Profile
from project.models.source import Source

_SAMPLE = 4096
_SEEING = ("vision_tower", "projector")


class Backbone(nn.Module):
    """`dtype` is that of the frozen weights and of the arithmetic; trained weights are always float32."""

    def __init__(self, source: Source, profile: Profile, collator: CollatorSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self.profile, self.dtype, self._sizing = source, profile, dtype, collator
        self.model: Any = pretrained.load_model(source, profile, dtype)
        self.signature = vision.weights_digest(weight.flatten()[:_SAMPLE] for weight in self.model.parameters())
        """Tells one checkpoint from another, by the start of each of its tensors."""
        processor = pretrained.load_processor(source, profile, collator, self.model.config)
        self.collator = Collator(processor, collator.max_length)
        self.cut: set[str] = set()
        """The digests of the items that lost text to `max_length`."""
        self.adapter: PeftModel | None
        self._wear(None)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def width(self) -> int:
        return self.model.config.get_text_config().hidden_size

    def forward(self, items: Sequence[Prepared]) -> tuple[Tensor, Tensor]:
        """The last hidden states (items, tokens, width), padded on the right, and their mask. No logits are made."""
        with self.autocast():
            inputs = self.inputs(items)
            return self.model.base_model(**inputs, use_cache=False).last_hidden_state, inputs["attention_mask"]

    def inputs(self, items: Sequence[Prepared], side: Literal["left", "right"] = "right") -> dict[str, Any]:
        self.cut.update(item.item.digest for item in items if item.was_cut)
        inputs = vision.to_device(self.collator.pad(items, side), self.device)
        if images := [image for item in items for image in item.images]:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.collator.store):
                features: Any = vision.image_features(self.model, self.collator, images)
            inputs["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=features)}
        return inputs

    def autocast(self) -> torch.autocast:
        # With its cache, casts made under no_grad would be reused by a later pass, which would get no gradient.
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def train(self, mode: bool = True) -> Self:
        """Frozen vision parts stay in evaluation mode, so that their features are the same, reused or not."""
        super().train(mode)
        if mode and not self._vision_is_trained():
            for path, part in self.profile.paths().items():
                if part in _SEEING:
                    self.model.get_submodule(path).eval()
        return self

    def tune(self, lora: LoraSettings, *, gradient_checkpointing: bool = False) -> None:
        self._wear(weights.make_trainable(self.model, self.profile, lora))
        if self.adapter:
            self.adapter.active_peft_config.revision = self.source.revision
        if gradient_checkpointing:
            self.model.activation_checkpointing_enable()
        if self._vision_is_trained():
            self.collator.store = None

    def reuse_features(self, folder: Path, max_bytes: int, writers: int = 1) -> None:
        """Keeps each image's features under `folder`, unless something that makes them is trained."""
        if self.profile.vision_tower and max_bytes and not self._vision_is_trained():
            software = [transformers.__version__, self.device.type, self.model.config.to_json_string()]
            makers = [*software, self.collator.preprocessing, vision.weights_digest(self._vision_weights())]
            self.collator.store = FeatureStore(folder / digest_of(makers), max_bytes, writers)

    def pixels_seen(self, picture: Picture) -> int:
        """The area at which the model looks at a picture."""
        tokens = self.collator.prepare(Item.of(picture)).ids.count(self.model.config.image_token_id)
        return tokens * pretrained.token_side(self._sizing, self.model.config) ** 2

    def save(self, folder: Path) -> None:
        weights.save(self.model, self.adapter, folder)

    def describe_adapter(self, folder: Path) -> None:
        if self.adapter:
            weights.describe(self.adapter, folder)

    def restore(self, folder: Path) -> None:
        """Takes up a checkpoint of this very training."""
        weights.restore(self.model, self.adapter, folder)

    def load(self, folder: Path) -> None:
        """Takes a folder's trained weights in place of the present ones, for inference."""
        if self.adapter:
            self.model = self.adapter.unload()
        self._wear(weights.load(self.model, folder))
        self.eval()

    def _wear(self, adapter: PeftModel | None) -> None:
        # peft changes `model` in place. Its wrapper is kept out of the module tree, where every name would be doubled.
        object.__setattr__(self, "adapter", adapter)
        for module in self.model.modules():
            if isinstance(module, LoraLayer):  # autocast would only undo peft's cast to float32
                module.cast_input_dtype_enabled = False

    def _vision_weights(self) -> list[nn.Parameter]:
        return [weight for name, weight in self.model.named_parameters() if self.profile.part_of(name) in _SEEING]

    def _vision_is_trained(self) -> bool:
        return any(weight.requires_grad for weight in self._vision_weights())
