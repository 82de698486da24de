"""Completions: sampling them, and the hidden states that predict them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from project.data.collator import Prepared
from project.models.backbone import Backbone


@dataclass(frozen=True)
class Completion:
    ids: tuple[int, ...]
    """As they were sampled, up to and including the first stop token."""
    stopped: bool
    text: str


@torch.no_grad()
def complete(
    backbone: Backbone,
    prompts: Sequence[Prepared],
    max_new_tokens: int,
    temperature: float = 0,
    seeds: Sequence[int] = (),
) -> list[Completion]:
    """Greedy at temperature 0. Otherwise each row draws from its own seed, whichever rows are beside it."""
    model, tokenizer = backbone.model, backbone.collator.tokenizer
    stops = stop_tokens(backbone)
    # The checkpoint's own penalties and top-k would make the rollouts those of another policy than the one trained.
    model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
    picker = _Picker(_placeholders(backbone), len(tokenizer), temperature, seeds, backbone.device)
    with backbone.evaluating(), backbone.autocast():  # in training mode, gradient checkpointing turns the KV cache off
        inputs = backbone.inputs(prompts, side="left")
        start = inputs["input_ids"].shape[1]
        sequences = model.generate(
            **inputs, max_new_tokens=max_new_tokens, use_cache=True, logits_processor=LogitsProcessorList([picker])
        )
    completions = []
    for ids in sequences[:, start:].tolist():
        end = next((index for index, token in enumerate(ids) if token in stops), len(ids))
        text = tokenizer.decode(ids[:end], skip_special_tokens=True).strip()
        completions.append(Completion(tuple(ids[: end + 1]), end < len(ids), text))
    return completions


def predicting_states(backbone: Backbone, prompts: Sequence[Prepared], completions: Sequence[Completion]) -> Tensor:
    """(all completion tokens, width). Each completion follows its prompt directly, and padding comes after both."""
    whole = [
        replace(prompt, ids=prompt.ids + done.ids[:-1], token_types=prompt.token_types + (0,) * (len(done.ids) - 1))
        for prompt, done in zip(prompts, completions, strict=True)
    ]
    hidden, mask = backbone(whole, [len(done.ids) for done in completions])
    first = torch.tensor([len(prompt.ids) - 1 for prompt in prompts], device=hidden.device)
    return hidden[mask.bool() & (torch.arange(mask.shape[1], device=hidden.device) >= first[:, None])]


def head_of(backbone: Backbone, width: int) -> Callable[[Tensor], Tensor]:
    """Hidden states to the first `width` logits, with the weights that the output layer has now."""
    layer = backbone.model.get_output_embeddings()
    weight, bias = (
        tensor if tensor is None or torch.is_grad_enabled() else tensor.data for tensor in (layer.weight, layer.bias)
    )

    def head(hidden: Tensor) -> Tensor:
        with backbone.autocast():
            return torch.nn.functional.linear(hidden, weight, bias)[:, :width]

    return head


def stop_tokens(backbone: Backbone) -> list[int]:
    listed = backbone.model.generation_config.eos_token_id
    tokens = [*(listed if isinstance(listed, list) else [listed]), backbone.collator.tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def _placeholders(backbone: Backbone) -> list[int]:
    """A sampled placeholder would claim features that no image has."""
    tokens = (getattr(backbone.model.config, name, None) for name in ("image_token_id", "video_token_id"))
    return [token for token in tokens if token is not None and token < len(backbone.collator.tokenizer)]


class _Picker(LogitsProcessor):
    """Makes greedy decoding sample: the largest of logit / T − log Exp(1) is a draw from softmax(logit / T)."""

    def __init__(
        self, banned: list[int], vocabulary: int, temperature: float, seeds: Sequence[int], device: torch.device
    ) -> None:
        self._banned, self._vocabulary, self._temperature = banned, vocabulary, temperature
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, self._banned] = scores[:, self._vocabulary :] = -torch.inf
        if not self._temperature:
            return scores
        noise = torch.stack([torch.empty_like(scores[0]).exponential_(generator=each) for each in self._generators])
        return scores / self._temperature - noise.clamp(min=torch.finfo(noise.dtype).tiny).log()
