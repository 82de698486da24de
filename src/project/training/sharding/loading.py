"""Loading a backbone such that a rank keeps only its part of each frozen matrix of the language model."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from project.core.errors import UserError
from project.models.backbone import Backbone
from project.models.pretrained.spec import own_manifest
from project.models.settings import LoraSettings
from project.models.shards import Shard, start_of
from project.models.speedups import llama_shaped
from project.training.sharding.exchange import Exchange
from project.training.sharding.reading import each_loaded_weight
from project.training.sharding.vocabulary import ShardedVocabulary

Build = Callable[[torch.device], Backbone]
_OR_DDP = "or set trainer.strategy=ddp"


def lay_out(
    build: Build, lora: LoraSettings | None, ranks: int, *, vocabulary: bool = True, whole_layers: bool = False
) -> Backbone:
    """On the meta device, with the weights to shard marked. `lora` is None for a model that stays frozen.

    Without `vocabulary`, the embeddings and the output layer stay whole. Without `whole_layers`, a decoder layer of a
    known shape is gathered in four parts.
    """
    backbone = build(torch.device("meta"))
    for path, sizes in _plan(backbone, lora, whole_layers=whole_layers).items():
        for name in sizes:
            Shard(path, ranks).mark(backbone.model.get_parameter(name))
    for weight in _vocabularies(backbone, lora) if vocabulary else ():
        Shard(None, ranks).mark(weight)
    return backbone


def load_sharded(
    build: Build, lora: LoraSettings | None, exchange: Exchange, *, vocabulary: bool = True, whole_layers: bool = False
) -> Backbone:
    """Every rank reads each weight itself, one at a time, and keeps its own part."""
    layout = build(torch.device("meta"))
    plan = _plan(layout, lora, whole_layers=whole_layers)
    layers = {path: exchange.new_layer(sizes, layout.dtype) for path, sizes in plan.items()}
    paths = {name: path for path, sizes in plan.items() for name in sizes}

    def split(name: str, weight: nn.Parameter) -> None:
        if name in paths and weight.dtype != layout.dtype:  # the model keeps it in float32, and so it stays whole
            del paths[name]
        elif name in paths:
            Shard(paths[name], exchange.mesh.size(), start_of(weight).clone()).mark(weight)
            layers[paths[name]].take(name, weight)

    shapes = {weight.shape for weight in _vocabularies(layout, lora) if vocabulary}
    with each_loaded_weight(split, shapes) as mapped:
        backbone = build(exchange.device)
    loaded = dict(backbone.model.named_parameters())
    for name in (name for name, path in paths.items() if not layers[path].holds(name, loaded.get(name))):
        raise UserError(
            f"trainer.strategy=fsdp splits each weight as it is read, and {name} is changed after that, by a hook or "
            f"by the model's own code. Save the changed model and set backbone.path to it, {_OR_DDP}."
        )
    for path, layer in layers.items():  # a run with a user's hooks has whole layers
        exchange.add(backbone.model, path, layer, hooked=path.rpartition(".")[0] == layout.profile.language_layers)
    if vocabulary:  # only now is it known which are tied
        for weight, users in _vocabularies(backbone, lora).items():
            _split_by_token(weight, users, exchange, is_mapped=weight.data_ptr() in mapped)
    return backbone


def _split_by_token(weight: nn.Parameter, users: list[nn.Module], exchange: Exchange, *, is_mapped: bool) -> None:
    start = start_of(weight).clone()
    vocabulary = ShardedVocabulary(weight, exchange, is_mapped=is_mapped)
    Shard(None, exchange.mesh.size(), start, vocabulary.look_up).mark(weight)
    for user in users:
        vocabulary.take_over(user)


def _plan(layout: Backbone, lora: LoraSettings | None, *, whole_layers: bool) -> dict[str, dict[str, int]]:
    """By gathered module, the size of each weight to shard. Vectors, tied and trained weights stay whole."""
    path, stack = layout.source.path, layout.profile.language_layers
    if not stack:
        raise UserError(
            f"trainer.strategy=fsdp shards a model layer by layer, and those of {path} are not known. Name their list "
            f"in model_profile.language_layers, {_OR_DDP}."
        )
    if getattr(layout.model.config, "quantization_config", None):
        raise UserError(
            f"{path} is stored quantised, and trainer.strategy=fsdp can't split its scales. Set backbone.path to the "
            f"unquantised model, {_OR_DDP}."
        )
    if layout.dtype != torch.float32 and (own := own_manifest(layout.source)) and own.dtype == "float32":
        raise UserError(
            f"{path} is a float32 export, and rounding it without losing its tuning takes the whole model, which "
            f"trainer.strategy=fsdp never holds. Export it with the run's dtype, or set trainer.precision=32-true."
        )
    uses = Counter(id(weight) for _, weight in layout.model.named_parameters(remove_duplicate=False))
    plan = defaultdict[str, dict[str, int]](dict)
    modules = [f"{stack}.{number}" for number, _ in layout.model.get_submodule(stack).named_children()]
    if not whole_layers and llama_shaped.layers_of(layout.model, layout.profile):
        modules = [f"{layer}.{part}" for layer in modules for part in llama_shaped.PARTS]
    for module in modules:
        for name, weight in layout.model.get_submodule(module).named_parameters(module):
            if weight.ndim > 1 and uses[id(weight)] == 1 and not _is_trained(layout, name, lora):
                plan[module][name] = weight.numel()
    if not plan:
        raise UserError(
            f"trainer.strategy=fsdp shards the frozen matrices of the language layers, and this run leaves {path} "
            f"none. Train with LoRA, or fewer layers with lora.last_layers, {_OR_DDP}."
        )
    return plan


def _vocabularies(backbone: Backbone, lora: LoraSettings | None) -> dict[Any, list[nn.Module]]:
    """The weights of the embeddings and the output layer, each with the modules that use it.

    One stays whole if it is trained, or might be used in a way that we don't know: by a module of another class, a hook
    or a checkpoint's own code.
    """
    model, profile = backbone.model, backbone.profile
    if not profile.generates or profile.hooks or not type(model).__module__.startswith("transformers.models."):
        return {}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    plain = [each for each in ends if type(each) in (nn.Embedding, nn.Linear) and each.weight.dtype == backbone.dtype]
    found = {each.weight: [user for user in plain if user.weight is each.weight] for each in plain}
    for name, weight in model.named_parameters(remove_duplicate=False):
        user = model.get_submodule(name.rpartition(".")[0])
        if weight in found and (user not in plain or _is_trained(backbone, name, lora)):
            del found[weight]
    return found


def _is_trained(backbone: Backbone, name: str, lora: LoraSettings | None) -> bool:
    """The weight itself, not an adapter beside it."""
    if lora is None:
        return False
    whole = lora.full_parts if lora.r else (*lora.parts, *lora.full_parts)
    return backbone.anatomy.is_tuned(name, whole, lora.last_layers, by_lora=False)
