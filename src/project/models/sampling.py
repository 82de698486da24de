"""Completions: sampling them, and the hidden states that predict them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from project.core.errors import UserError
from project.data.collate.collator import Prepared
from project.data.rows import Item
from project.models.backbone import Backbone
from project.models.hardware import on_device
from project.models.shards import is_sharded, shard_of
from project.models.speedups import fused_lora

_BLOCK = 256
_LEAST_BLOCKS = 4
"""A smaller vocabulary would save few random numbers by its blocks."""
_CARRIED = ("cache", "attention_mask", "position_ids", "use_cache", "logits_to_keep")
"""What later tokens need. The rest is for the prompt and its images."""


@dataclass(frozen=True)
class Completion:
    ids: tuple[int, ...]
    """As they were sampled, up to and including the first stop token."""
    stopped: bool
    text: str
    entropy: float = field(default=0.0, compare=False)
    """If it was asked for: that of the distributions that the tokens were drawn from, summed, in nats."""


@torch.no_grad()
def complete(
    backbone: Backbone,
    prompts: Sequence[Prepared],
    max_new_tokens: int,
    temperature: float = 0,
    seeds: Sequence[int] = (),
    *,
    entropy: bool = False,
    by_blocks: bool = True,
) -> list[Completion]:
    """Greedy at temperature 0. Otherwise each row draws from its own seed, whichever rows are beside it.

    A prompt that comes several times, as the very same object, is read once, and its KV cache is copied. Without
    `by_blocks`, a draw takes a random number for each token of the vocabulary: the distribution is the same, and a seed
    gives other tokens.
    """
    model, tokenizer = backbone.model, backbone.collator.tokenizer
    stops = stop_tokens(backbone)
    # The checkpoint's own penalties and top-k would make the rollouts those of another policy than the one trained.
    model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
    by_blocks = entropy or (by_blocks and len(tokenizer) >= _LEAST_BLOCKS * _BLOCK)
    picker = _Picker(backbone, temperature, seeds, by_blocks=by_blocks, entropy=entropy)
    distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    with backbone.evaluating(), backbone.autocast():  # in training mode, gradient checkpointing turns the KV cache off
        inputs = backbone.inputs(list(distinct), side="left")
        prefill = backbone.speedups.packed(model, list(distinct), backbone.pass_cost, left=True)
        decode = partial(_decode, picker, stops, max_new_tokens, [distinct[prompt] for prompt in prompts], prefill)
        # Compiled layers would be compiled again for the cache.
        with torch.compiler.set_stance("force_eager"), fused_lora.held():
            rows = model.generate(**inputs, max_new_tokens=max_new_tokens, use_cache=True, custom_generate=decode)
    completions = []
    entropies = picker.entropies.tolist() if entropy else [0.0] * len(rows)
    for ids, total in zip(rows, entropies, strict=True):
        stopped = ids[-1] in stops
        text = tokenizer.decode(ids[: len(ids) - stopped], skip_special_tokens=True).strip()
        completions.append(Completion(tuple(ids), stopped, text, total))
    return completions


def _decode(
    pick: "_Picker",
    stops: Sequence[int],
    limit: int,
    sources: list[int],
    prefill: AbstractContextManager[None],
    model: Any,
    input_ids: Tensor,
    **state: Any,
) -> list[list[int]]:
    """Each row's new tokens. transformers has set up the cache and the positions; a row leaves once it has stopped.

    `sources` has each row's place in `input_ids`, and from then on in the cache. `prefill` goes around the first pass.
    """
    for name in ("logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer"):
        state.pop(name, None)
    rows: list[list[int]] = [[] for _ in sources]
    live = list(range(len(rows)))
    for step in range(limit):
        inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=not step, **state)
        with nullcontext() if step else prefill:
            logits = model(**inputs, return_dict=True).logits[:, -1]
        tokens = pick(logits[_index(sources, logits)].float(), live)
        for row, token in zip(live, tokens.tolist(), strict=True):
            rows[row].append(token)
        going = [place for place, row in enumerate(live) if rows[row][-1] not in stops]
        if not going:
            break
        state = {name: value for name, value in state.items() if name in _CARRIED and value is not None}
        kept, sources = _index([sources[place] for place in going], input_ids), list(range(len(going)))
        if isinstance(kept, Tensor):
            state["cache"].reorder_cache(kept)
        live, input_ids = [live[place] for place in going], tokens[_index(going, tokens), None]
        if "attention_mask" in state:  # there is none without padding
            state["attention_mask"] = torch.nn.functional.pad(state["attention_mask"][kept], (0, 1), value=1)
        if "position_ids" in state:  # (rows, tokens), after any axes of the model's own
            state["position_ids"] = state["position_ids"][..., kept, -1:] + 1
    return rows


def _index(places: list[int], rows: Tensor) -> Tensor | slice:
    """Most steps keep every row where it is, and then nothing is copied."""
    return slice(None) if places == list(range(len(rows))) else on_device(places, rows.device)


def predicting_states(backbone: Backbone, prompts: Sequence[Prepared], completions: Sequence[Completion]) -> Tensor:
    """(all completion tokens, width). Each completion follows its prompt directly, and padding comes after both."""
    whole = [
        replace(prompt, ids=prompt.ids + done.ids[:-1], token_types=prompt.token_types + (0,) * (len(done.ids) - 1))
        for prompt, done in zip(prompts, completions, strict=True)
    ]
    places = [range(len(prompt.ids) - 1, len(each.ids)) for prompt, each in zip(prompts, whole, strict=True)]
    return states_at(backbone(whole, [len(done.ids) for done in completions])[0], places)


def states_at(hidden: Tensor, places: Sequence[Sequence[int]]) -> Tensor:
    """(items, tokens, width) to (all places, width), given each item's places."""
    flat = [row * hidden.shape[1] + place for row, each in enumerate(places) for place in each]
    return hidden.flatten(0, 1).index_select(0, on_device(torch.tensor(flat, dtype=torch.long), hidden.device))


def head_of(backbone: Backbone, width: int) -> Callable[[Tensor], Tensor]:
    """Hidden states to the first `width` logits, with the weights that the output layer has now."""
    layer = backbone.model.get_output_embeddings()
    weight, bias = (
        tensor if tensor is None or torch.is_grad_enabled() else tensor.data for tensor in (layer.weight, layer.bias)
    )
    project = layer if shard_of(layer.weight) else partial(torch.nn.functional.linear, weight=weight, bias=bias)
    config = backbone.model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def head(hidden: Tensor) -> Tensor:
        with backbone.autocast():
            logits = project(hidden)[:, :width]
        logits = logits if scale == 1 else logits * scale
        return (logits / cap).tanh() * cap if cap else logits

    return head


@torch.no_grad()
def check_head(backbone: Backbone) -> None:
    """The loss makes its logits apart from the model, and a model may do more to them than `head_of` knows."""
    if backbone.device.type == "meta":
        return
    probe = backbone.collator.prepare(Item.of("a"))
    with backbone.evaluating(), backbone.autocast():
        own = backbone.model(**backbone.inputs([probe]), use_cache=False).logits[0].float()
        ours = head_of(backbone, own.shape[1])(backbone([probe])[0][0]).float()
    if is_sharded(backbone) and own.isnan().any():
        raise UserError(
            f"{backbone.source.path} gives NaN logits when it is sharded, so it may read a weight outside the weight's "
            "module. Set trainer.strategy=ddp."
        )
    if (ours - own).norm() > 0.01 * own.norm():
        raise UserError(
            f"{backbone.source.path} does more to its logits than its output layer does, in a way that the loss "
            "would miss. Choose another backbone."
        )


def stop_tokens(backbone: Backbone) -> list[int]:
    listed = backbone.model.generation_config.eos_token_id
    tokens = [*(listed if isinstance(listed, list) else [listed]), backbone.collator.tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def never_drawn(backbone: Backbone, width: int) -> Tensor:
    """(width,): true for placeholders, and for the rows of the output layer that stand for no token."""
    banned = torch.arange(width) >= len(backbone.collator.tokenizer)
    banned[[token for token in _placeholders(backbone) if token < width]] = True
    return on_device(banned, backbone.device)


def _placeholders(backbone: Backbone) -> list[int]:
    """A sampled placeholder would claim features that no image has."""
    tokens = (getattr(backbone.model.config, name, None) for name in ("image_token_id", "video_token_id"))
    return [token for token in tokens if token is not None and token < len(backbone.collator.tokenizer)]


class _Picker:
    """The largest of logit / T − log Exp(1) is a draw from softmax(logit / T)."""

    def __init__(
        self, backbone: Backbone, temperature: float, seeds: Sequence[int], *, by_blocks: bool, entropy: bool
    ) -> None:
        self._banned, self._temperature, self._by_blocks = cache(partial(never_drawn, backbone)), temperature, by_blocks
        self._generators = [torch.Generator(backbone.device).manual_seed(seed) for seed in seeds]
        self._measures, self.entropies = entropy, torch.zeros(len(seeds), device=backbone.device)

    def __call__(self, scores: Tensor, rows: list[int]) -> Tensor:
        scores.masked_fill_(self._banned(scores.shape[1]), -torch.inf)
        if not self._temperature:
            return scores.argmax(1)
        scores.div_(self._temperature)
        if not self._by_blocks:
            return (scores - self._noise(rows, scores.shape[1]).log_()).argmax(1)
        if not self._measures:
            return self._draw_by_blocks(scores.softmax(1), rows)
        log_p = scores.log_softmax(1).clamp_(min=torch.finfo(scores.dtype).min)
        probabilities = log_p.exp()
        self.entropies[_index(rows, self.entropies)] -= log_p.mul_(probabilities).sum(1)
        return self._draw_by_blocks(probabilities, rows)

    def _draw_by_blocks(self, probabilities: Tensor, rows: Sequence[int]) -> Tensor:
        """A block of the vocabulary, and then a token in it: hundreds of random numbers a row, not one for each token.

        The inverse of the CDF would need just one, but rounding, which differs with the pass, would often change it.
        """
        blocks = torch.nn.functional.pad(probabilities, (0, -probabilities.shape[1] % _BLOCK)).unflatten(
            1, (-1, _BLOCK)
        )
        among, within = self._noise(rows, blocks.shape[1] + _BLOCK).split([blocks.shape[1], _BLOCK], dim=1)
        block = (blocks.sum(2) / among).argmax(1)
        return block * _BLOCK + (blocks[torch.arange(len(rows), device=block.device), block] / within).argmax(1)

    def _noise(self, rows: Sequence[int], width: int) -> Tensor:
        """Exp(1), from each row's own generator."""
        # float32 could never draw the rarest tokens
        uniform = self.entropies.new_empty((len(rows), width), dtype=torch.float64)
        for draws, row in zip(uniform, rows, strict=True):
            draws.uniform_(generator=self._generators[row])
        noise = uniform.neg_().add_(1).log_().float().neg_()  # in half the time that `exponential_` takes
        return noise.clamp_(min=torch.finfo(noise.dtype).tiny)
