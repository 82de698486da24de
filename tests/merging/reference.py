"""Tiny models with stock peft adapters, and merges done the slow way: on dense fp64 tensors."""

import math
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from project.merging.settings import StrategySettings

SLERP, LINEAR = StrategySettings(name="slerp"), StrategySettings(name="linear")
WEIGHTS = "adapter_model.safetensors"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(3, 20, 12))
        self.down_proj = nn.Parameter(torch.randn(3, 12, 10))


def toy():
    """One of each kind of layer that LoRA reaches, with the same weights on every call."""
    torch.manual_seed(0)
    blocks = [nn.ModuleDict({"q": nn.Linear(12, 16), "v": nn.Linear(12, 9), "experts": Experts()}) for _ in range(2)]
    parts = {
        "embed_tokens": nn.Embedding(15, 12),
        "conv1": nn.Conv1d(4, 6, 3),
        "conv2": nn.Conv2d(3, 8, (2, 3)),
        "conv3": nn.Conv3d(3, 8, 2),
        "grouped": nn.Conv2d(4, 4, 3, groups=2),
        "blocks": nn.ModuleList(blocks),
        "norm": nn.BatchNorm1d(12),
        "head": nn.Linear(12, 5),
    }
    return nn.ModuleDict(parts)


def save_adapter(folder, seed, model=toy, dtype=torch.float32, **options):
    """An adapter that peft wrote, with random values in all that it trains."""
    config = LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q", "v"], **options})
    with warnings.catch_warnings(action="ignore"):
        tuned = get_peft_model(model(), config)
        generator = torch.Generator().manual_seed(seed)
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.data = torch.randn(parameter.shape, generator=generator).to(dtype)
        tuned.save_pretrained(folder, save_embedding_layers="auto" if model is not toy else False)
    return folder


def loaded_updates(folder, model=toy):
    """What an adapter changes in the model's weights, once stock peft has loaded it and folded it in."""
    before = model().double().state_dict()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|did not match|Unexpected keyword).*")
        after = PeftModel.from_pretrained(model().double(), folder).merge_and_unload().state_dict()
    return {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}


def dense_slerp(tensors, weights):
    result, total = tensors[0], weights[0]
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        total += weight
        t = weight / total if total else 0
        lengths = result.norm() * tensor.norm()
        cosine = float((result * tensor).sum() / lengths) if lengths else 1
        if abs(cosine) > 0.9995:
            result = (1 - t) * result + t * tensor
        else:
            theta = math.acos(cosine)
            result = (math.sin((1 - t) * theta) * result + math.sin(t * theta) * tensor) / math.sin(theta)
    return result


def dense_mean(tensors, weights):
    return sum(weight * tensor for weight, tensor in zip(weights, tensors, strict=True)) / sum(weights)


def expected_updates(inputs, weights=None, method=dense_slerp, averaged=(), model=toy):
    updates = [loaded_updates(folder, model) for folder in inputs]
    zeros = {name: torch.zeros_like(tensor) for update in updates for name, tensor in update.items()}
    return {
        name: (dense_mean if any(part in name for part in averaged) else method)(
            [update.get(name, zero) for update in updates], weights or [1] * len(inputs)
        )
        for name, zero in zeros.items()
    }


def error(actual, expected):
    """The worst relative Frobenius error of any tensor."""
    assert actual.keys() == expected.keys()
    return max(float((actual[name] - tensor).norm() / tensor.norm()) for name, tensor in expected.items())


def rewrite(source, folder, change):
    """A copy of an adapter, with `change(key, tensor)` in place of each tensor."""
    folder.mkdir()
    (folder / "adapter_config.json").write_bytes((source / "adapter_config.json").read_bytes())
    save_file({key: change(key, tensor) for key, tensor in load_file(source / WEIGHTS).items()}, folder / WEIGHTS)
    return folder


def scaled(source, folder, factor):
    return rewrite(source, folder, lambda key, tensor: factor * tensor if "lora_B" in key else tensor)
