"""A base model with its collator and trained weights: prepared items in, hidden states out."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
import transformers
from peft import PeftModel
from torch import Tensor, nn

from project.core.errors import UserError
from project.data.collate.collator import Collator
from project.data.collate.feature_store import FeatureStore
from project.data.collate.pair_collator import PairCollator, TextPairCollator
from project.data.collate.prepared import Prepared, PreparedImage, stack
from project.data.collate.settings import CollatorSettings
from project.data.collate.token_collator import TokenCollator
from project.data.images import ImageRef
from project.data.rows import digest_of
from project.models import dropout, targets, vision, weights
from project.models.moe import Routing
from project.models.pretrained import auto, heads, sizing
from project.models.pretrained.missing_head import MissingHead
from project.models.pretrained.published import usage_of
from project.models.pretrained.source import Source
from project.models.profiles.anatomy import SEEING, Anatomy
from project.models.settings import LoraSettings, Profile, Quantization
from project.models.shards import start_of
from project.models.speedups import Speedups

CPU = torch.device("cpu")


def _positions(model: Any) -> int | None:
    """Past its first length, LongRoPE turns every position another way, so one long row would change its whole pass."""
    text = model.config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    first = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return first or getattr(text, "max_position_embeddings", None)


class Backbone(nn.Module):
    """`dtype` is that of the frozen weights and of the arithmetic; trained weights are always float32.

    On the meta device, it has the module tree and the collator, and no weights.
    """

    def __init__(
        self,
        source: Source,
        profile: Profile,
        collator: CollatorSettings,
        dtype: torch.dtype,
        quantization: Quantization = None,
        device: torch.device = CPU,
        *,
        speedups: bool = True,
        attn_implementation: str | None = None,
    ) -> None:
        super().__init__()
        self.source, self.profile, self.dtype, self.quantization = source, profile, dtype, quantization
        self.attn_implementation = attn_implementation
        self.model: Any
        self.model, self.collator = self._load(collator, device)
        self.profile = profile = heads.fitted(profile, self.model)
        self.anatomy = Anatomy(self.model, profile, source.path)
        self.speedups = Speedups(enabled=speedups, own_attention=not attn_implementation)
        self.speedups.apply_to_model(self.model, profile, dtype, device)
        is_watched = profile.moe and profile.moe.router_output
        self.routing = Routing(self.model, profile.moe, self.anatomy) if profile.moe and is_watched else None
        starts = (start_of(weight) for weight in self.model.parameters() if not weight.is_meta)
        self.signature = vision.weights_digest(starts)
        """Tells one checkpoint from another, by the start of each of its tensors."""
        self.cut: set[str] = set()
        """The digests of the items that lost text to `max_length`."""
        self.others_bytes = 0.0
        """What the weights of its run's other models, such as a teacher, take of the device."""
        self.adapter: PeftModel | None
        self._set_adapter(None)

    def _load(self, settings: CollatorSettings, device: torch.device) -> tuple[Any, Collator]:
        model = auto.load_model(
            self.source, self.profile, self.dtype, self.quantization, device, self.attn_implementation
        )
        processor = auto.load_processor(self.source, self.profile, settings, model.config)
        if self.profile.classifies and model.config.pad_token_id is None:  # a decoder finds its last token by this
            model.config.pad_token_id = processor.pad_token_id or 0
        limits = [_positions(model), settings.max_length]
        if not self.profile.generates:  # some encoders have positions that they keep for themselves
            limits.append(getattr(processor, "tokenizer", processor).model_max_length)
        return model, self._collator(processor, settings.model_copy(update={"max_length": min(filter(None, limits))}))

    def _collator(self, processor: Any, settings: CollatorSettings) -> Collator:
        sees = bool(self.profile.vision_tower)
        if self.profile.usage == "multi_vector":
            collator: Collator = TokenCollator(processor, settings, sees=sees, is_causal=self.profile.generates)
        else:
            kinds = {None: Collator, "text_pair": TextPairCollator}
            collator = kinds.get(settings.pairing, PairCollator)(processor, settings, sees=sees)
        if sees and settings.prompt is None and settings.pairing != "roles" and not collator.agrees_with_processor():
            raise UserError(
                f"The processor of {self.source.path} gives an image other tokens within a prompt than alone, so our "
                "prompts would differ from its own. State the prompt yourself with collator.template."
            )
        return collator

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def width(self) -> int:
        return heads.state_width(self.model.config, self.profile)

    @property
    def vector_width(self) -> int:
        """Of a retriever's vectors, be they one for each item or for each token."""
        return self.profile.head.width if self.profile.head else self.width

    @property
    def has_new_head(self) -> bool:
        """Whether its head's weights were drawn, and not read from the checkpoint."""
        return bool(heads.head_paths(self.model, self.profile)) and usage_of(self.source) != self.profile.usage

    @property
    def pass_cost(self) -> int:
        """What one more pass costs, in padded tokens, which only a packed pass's attention has to work on.

        A GPU takes as long over a few tokens as over thousands, and bfloat16 speeds up the tokens but not the pass.
        """
        if self.device.type != "cpu":
            return 4096
        return (1024 if self.dtype == torch.bfloat16 else 256) if self.speedups.packs else 64

    @property
    def shares_prefixes(self) -> bool:
        """Whether a pass, in the present mode, computes a start that its items share only once."""
        return self.speedups.packs and not dropout.is_active(self.model.get_submodule(self.profile.language_layers))

    @property
    def takes_features(self) -> bool:
        """Whether the vision tower can be run apart from the rest."""
        return "mm_encoder_outputs" in inspect.signature(self.model.base_model.forward).parameters

    def forward(self, items: Sequence[Prepared], shares: Sequence[float] | None = None) -> tuple[Tensor, Tensor]:
        """The last hidden states (items, tokens, width), padded on the right, and their mask. No logits are made.

        `shares` are what each item counts for in the summed loss, to which a balance loss is added.
        """
        with self.autocast(), self.speedups.packed(self.model, items, self.pass_cost):
            inputs = self.inputs(items)
            run = partial(self.model.base_model, **inputs, use_cache=False)
            mask = inputs["attention_mask"]
            if not (self.routing and self.training and torch.is_grad_enabled()):
                return run().last_hidden_state, mask
            with self.routing.watching(self.model) as outputs:
                hidden = run().last_hidden_state
        return self.routing.account(hidden, outputs, mask, shares), mask

    def classify(self, items: Sequence[Prepared]) -> Tensor:
        """A cross-encoder's logits, (items, 1)."""
        inputs = self.inputs(items)
        # A decoder finds its last token by its config's pad id, which may not be the tokenizer's.
        inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, self.model.config.pad_token_id)
        with self.autocast():
            return self.model(**inputs).logits

    def inputs(self, items: Sequence[Prepared], side: Literal["left", "right"] = "right") -> dict[str, Any]:
        self.cut.update(item.item.digest for item in items if item.was_cut)
        inputs = self.collator.pad(items, side)
        images = [image for item in items for image in item.images]
        if images and self.takes_features:
            found = self._features(partial(vision.token_features, self.model), images)
            return vision.to_device(inputs, self.device) | {
                "mm_encoder_outputs": vision.as_model_input(found, self.width)
            }
        return vision.to_device(
            inputs | (stack(list(map(self.collator.pixels, images))) if images else {}), self.device
        )

    def _features(self, tower: vision.Tower, images: Sequence[PreparedImage]) -> list[Tensor]:
        share = not any(map(dropout.is_active, self._vision_parts))
        return vision.image_features(tower, self.collator, images, self.device, share=share)

    @property
    def _vision_parts(self) -> list[nn.Module]:
        return [self.model.get_submodule(path) for part in SEEING for path in self.anatomy.paths_of(part)]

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
        if mode and not self._vision_is_trained:
            for part in self._vision_parts:
                part.eval()
        return self

    def compile_layers(self) -> None:
        """Each of the language model's layers, in place, so that the weights keep their names."""
        self.speedups.stop_packing()  # the compiler can't follow its hooks
        for layer in self.model.get_submodule(self.profile.language_layers).children():
            layer.compile(dynamic=True)

    def tune(self, lora: LoraSettings, *, gradient_checkpointing: bool = False, balance_loss: float = 0) -> None:
        self._set_adapter(targets.make_trainable(self.model, self.anatomy, lora))
        if self.adapter:
            config = self.adapter.active_peft_config
            config.base_model_name_or_path, config.revision = self.source.path, self.source.revision
        if gradient_checkpointing:
            self._checkpoint_activations()
        if self.routing:
            self.routing.weight = balance_loss

    def _checkpoint_activations(self) -> None:
        self.model.activation_checkpointing_enable()

    @property
    def can_reuse_features(self) -> bool:
        return bool(self.profile.vision_tower) and self.takes_features and not self._vision_is_trained

    def reuse_features(self, folder: Path, max_bytes: int, writers: int = 1) -> None:
        """Keeps each image's features under `folder`, unless something that makes them is trained."""
        if max_bytes and self.can_reuse_features:
            config = self.model.config.to_json_string() if hasattr(self.model, "config") else ""
            outside = [w for name, w in self.model.named_parameters() if set(self.anatomy.parts_of(name)) <= SEEING]
            if self.profile.generates:  # these make no feature, and may be sharded
                ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
                unused = {weight for end in filter(None, ends) for weight in end.parameters()}
                outside = [weight for weight in outside if weight not in unused]
            software = [transformers.__version__, self.device.type, str(self.dtype), self.profile.hooks, config]
            software += ["patches"] * (self.profile.is_dual and self.profile.head is not None)
            makers = [*software, self.collator.preprocessing, vision.weights_digest(outside)]
            self.collator.store = FeatureStore(folder / digest_of(makers), max_bytes, writers)

    def check_generates(self) -> None:
        """Refuses a checkpoint that came without its output layer."""
        if self.profile.generates and isinstance(head := self.model.get_output_embeddings(), MissingHead):
            head.forward()

    def leave_room(self, new_tokens: int) -> None:
        """Lowers the longest prompt, if need be, so that an answer still has positions."""
        self.check_generates()
        positions = _positions(self.model) or math.inf
        if new_tokens >= positions:
            raise UserError(
                f"max_new_tokens is {new_tokens}, and the model has {positions} positions in all. Lower it."
            )
        self.collator.max_length = int(min(self.collator.settings.max_length, positions - new_tokens))

    def stop_own_dropout(self) -> None:
        dropout.stop_own(self.model)

    def pixels_seen(self, image_ref: ImageRef, among_others: bool = False) -> int:
        """The area at which the model looks at an image."""
        image, settings = self.collator.process(image_ref, among_others), self.collator.settings
        if not settings.token_side:
            return self.collator.pixels(image)["pixel_values"].size // 3
        tokens = int((image.layout["input_ids"] == self.model.config.image_token_id).sum())
        return tokens * sizing.token_side(settings, self.model.config) ** 2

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
        self._set_adapter(weights.load(self.model, folder))
        self.eval()

    def fold(self) -> None:
        """Adds the adapter into the base weights, for good."""
        assert not self.quantization, "four bits would round the update away"
        if self.adapter:
            self.model = self.adapter.merge_and_unload()
            self._set_adapter(None)

    def _set_adapter(self, adapter: PeftModel | None) -> None:
        # peft changes `model` in place. Its wrapper is kept out of the module tree, where every name would be doubled.
        object.__setattr__(self, "adapter", adapter)
        self.speedups.apply_to_adapter(self.model)
        tuned = [name for name, w in self.model.named_parameters() if w.requires_grad or weights.is_adapters(name)]
        self._vision_is_trained = any(SEEING & set(self.anatomy.parts_of(name)) for name in tuned)
        if self._vision_is_trained:
            self.collator.store = None
