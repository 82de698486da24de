"""Tiny models with stock peft adapters, and merges done the slow way: on dense fp64 tensors."""

import math
import warnings
import zlib
from itertools import combinations

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from project.merging import merge as merging
from project.merging.selection import select
from project.merging.settings import MergeSettings, StrategySettings

SLERP, LINEAR = StrategySettings(name="slerp"), StrategySettings(name="linear")
KARCHER, MODEL_STOCK = StrategySettings(name="karcher"), StrategySettings(name="model_stock")
TIES, DARE = StrategySettings(name="ties", density=0.3), StrategySettings(name="dare", density=0.6, seed=7)
WEIGHTS = "adapter_model.safetensors"


def merge(inputs, output, strategy, base=None, **settings):
    settings = MergeSettings.parse(settings)
    return merging.merge(select(list(map(str, inputs)), settings, base and str(base)), output, strategy, settings)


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


def dense_karcher(tensors, weights):
    """By another iteration than the product's: the mean is a fixed point of normalising Σ wᵢ·θᵢ/sin θᵢ·uᵢ."""
    units = [(weight, tensor / tensor.norm()) for weight, tensor in zip(weights, tensors, strict=True) if tensor.any()]
    mean = sum(weight * unit for weight, unit in units)
    for _ in range(200):
        angles = [math.acos(min(1, float((mean * unit).sum() / mean.norm()))) for _, unit in units]
        mean = sum(w * (a / math.sin(a) if a else 1) * unit for (w, unit), a in zip(units, angles, strict=True))
    return mean / mean.norm() * dense_mean([tensor.norm() for tensor in tensors], weights)


def dense_model_stock(tensors, weights):
    """The paper's formula, with the effective number of inputs where the weights differ."""
    pairs = list(combinations(zip(weights, tensors, strict=True), 2))
    cosines = [float(torch.cosine_similarity(x.flatten(), y.flatten(), dim=0)) for (_, x), (_, y) in pairs]
    cosine = max(0, dense_mean(cosines, [v * w for (v, _), (w, _) in pairs]))
    count = sum(weights) ** 2 / sum(weight**2 for weight in weights)
    return count * cosine / (1 + (count - 1) * cosine) * dense_mean(tensors, weights)


def dense_ties(tensors, weights):
    """Element by element, as the paper describes it."""
    kept = []
    for tensor in tensors:
        values = tensor.flatten().tolist()
        least = sorted(map(abs, values))[-max(1, round(TIES.density * len(values)))]
        kept.append([value if abs(value) >= least else 0 for value in values])
    merged = []
    for column in zip(*kept, strict=True):
        sign = math.copysign(1, dense_mean(column, weights))
        agreeing = [(value, weight) for value, weight in zip(column, weights, strict=True) if value * sign > 0]
        merged.append(dense_mean(*zip(*agreeing, strict=True)) if agreeing else 0)
    return torch.tensor(merged, dtype=torch.float64).reshape(tensors[0].shape)


def dense_dare(tensors, weights, name):
    """A seed must keep giving the same result, so the random streams are spelled out here."""
    streams = (np.random.default_rng([DARE.seed, index, zlib.crc32(name.encode())]) for index in range(len(tensors)))
    masks = (torch.tensor(stream.random(tuple(tensors[0].shape)) < DARE.density) for stream in streams)
    return dense_mean([tensor * mask / DARE.density for tensor, mask in zip(tensors, masks, strict=True)], weights)


COMBINATIONS = [(SLERP, dense_slerp), (LINEAR, dense_mean), (KARCHER, dense_karcher), (MODEL_STOCK, dense_model_stock)]


def best_of_rank(name, tensor, rank):
    u, s, vh = torch.linalg.svd(tensor if "experts" in name else tensor.flatten(1), full_matrices=False)
    return (u[..., :rank] * s[..., None, :rank] @ vh[..., :rank, :]).reshape(tensor.shape)


def distance(actual, expected):
    """Relative, over all tensors as one."""
    apart = sum((actual[name] - tensor).square().sum() for name, tensor in expected.items())
    return float(apart / sum(tensor.square().sum() for tensor in expected.values())) ** 0.5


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


def nudged(source, folder, seed, by=0.5):
    """As a later checkpoint of the same training is."""
    generator = torch.Generator().manual_seed(seed)
    return rewrite(source, folder, lambda _, x: x + by * torch.randn(x.shape, generator=generator))


def scaled(source, folder, factor):
    return rewrite(source, folder, lambda key, tensor: factor * tensor if "lora_B" in key else tensor)
