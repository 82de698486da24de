"""Language models whose layers are a norm, rotary attention, a norm and a gated MLP, and nothing else.

Only attention mixes their tokens, so they can be packed. Their norm and their gate each become one autograd node, which
keeps less of the activations than the plain formula. The norm also goes over them less often.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from project.models.profiles.profile import Profile

MODELS = frozenset(
    {
        "LlamaModel",
        "MistralModel",
        "Qwen2Model",
        "Qwen3Model",
        "Qwen2VLTextModel",
        "Qwen2_5_VLTextModel",
        "Qwen3VLTextModel",
    }
)
"""A test holds each of these against its own code. Any other model runs as transformers wrote it."""
PARTS = ("self_attn", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
"""A layer calls these in turn, and uses its matrices nowhere else."""


def layers_of(model: nn.Module, profile: Profile) -> list[Any]:
    """Empty if the model is of another shape, or might be: a checkpoint's own code or a hook may do anything."""
    if not profile.language_layers or profile.hooks:
        return []
    modules = dict(model.named_modules())
    if not isinstance(modules.get(profile.language_layers), nn.ModuleList):  # `Anatomy` says what is wrong
        return []
    owner = type(modules[profile.language_layers.rpartition(".")[0]])
    is_known = owner.__name__ in MODELS and all(
        each.__module__.startswith("transformers.models.") for each in (owner, type(model))
    )
    return list(modules[profile.language_layers].children()) if is_known else []


def fuse(layer: Any) -> None:
    attention = layer.self_attn
    of_heads = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    for norm in (layer.input_layernorm, layer.post_attention_layernorm, *of_heads):
        norm.forward = partial(_normalise, norm)
    if attention.config.hidden_act == "silu":
        layer.mlp.forward = partial(_feed_forward, layer.mlp)


def _normalise(norm: Any, x: Tensor) -> Tensor:
    if norm.weight.requires_grad or norm.weight.dtype != x.dtype or torch.compiler.is_compiling():
        return type(norm).forward(norm, x)
    if not torch.is_grad_enabled():
        return _rms_norm(x, norm.weight, norm.variance_epsilon)[0]
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and the scale of each token."""
    exact = x.float()
    scale = exact.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (exact * scale).to(x.dtype).mul_(weight), scale


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():  # the compiler fuses the plain formula itself
        return type(mlp).forward(mlp, x)
    return mlp.down_proj(_Gate.apply(mlp.gate_proj(x), mlp.up_proj(x)))


class _RmsNorm(torch.autograd.Function):
    """weight · x / √(mean x² + ε) for a frozen weight. Its output has the very bits of the plain formula's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normalised, scale = _rms_norm(x, weight, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return normalised

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (x, weight, scale), (gradient,) = ctx.saved_tensors, gradients
        exact, slope = x.float(), (gradient * weight).float().mul_(scale)
        along = (slope * exact).mean(-1, keepdim=True).mul_(scale.square())
        return slope.addcmul_(exact, along, value=-1).to(x.dtype), None, None


class _Gate(torch.autograd.Function):
    """silu(gate) · up. The first factor is computed again in the backward pass, not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), (gradient,) = ctx.saved_tensors, gradients
        with torch.enable_grad():
            opened = silu(leaf := gate.detach().requires_grad_())
        (of_gate,) = torch.autograd.grad(opened, leaf, gradient * up)
        return of_gate, opened.detach().mul_(gradient)
