"""The cases of `parity`, and others that only sharding makes hard. As a program, it is one sharded rank of two."""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch

from project.config.schema import TrainerSettings
from project.core import heap, terminal
from project.core.errors import UserError
from project.data.rows import Item, Pair
from project.data.splits import Splits
from project.models.profiles import registry
from project.models.sampling import check_head, head_of
from project.models.settings import LoraSettings
from project.models.shards import shard_of
from project.tasks import parallel
from project.tasks.embedding.module import EmbeddingModule
from project.tasks.embedding.settings import EmbeddingSettings
from project.tasks.module import TrainingArgs
from project.training.launch import distributed
from project.training.launch.placement import Placement, device_of
from project.training.sharding.exchange import Exchange
from project.training.sharding.loading import load_sharded
from project.training.sharding.vocabulary import ShardedVocabulary
from tests.helpers import add_lora, gradients, load_backbone
from tests.runs import parity

TEXTS = [Pair(Item.of("What is " * (i + 1), "it?"), Item.of(f"right {i}"), ()) for i in range(7)]
MODELS = {
    # The family, and what differs from the usual: how it is tuned, its dtype, and where one rank runs out of memory.
    "whole layers, recomputed": ("qwen2_vl", {"gradient_checkpointing": True, "whole_layers": True}),
    "layers in parts, recomputed": ("qwen2_vl", {"gradient_checkpointing": True}),
    "layers in parts, with peft's own forward pass": ("qwen2_vl", {"dropout": 1e-12}),
    "bfloat16": ("qwen2_vl", {"dtype": torch.bfloat16}),
    "the last layer tuned in full": ("qwen2_vl", {"r": None, "alpha": None, "last_layers": 1}),
    "the projector alone tuned": ("qwen2_vl", {"r": None, "alpha": None, "parts": ["projector"]}),
    "out of memory in a forward pass": ("qwen2_vl", {"fails": "forward"}),
    "out of memory in a backward pass": ("qwen2_vl", {"fails": "backward"}),
    "fused experts, and features between layers": ("qwen3_vl_moe", {"balance_loss": 0.1}),
    "experts stored apart, routers tuned in full": ("deepseek_v3", {"full_parts": ["router"]}),
    "all but the routers tuned in full": ("qwen3_vl_moe", {"r": None, "alpha": None}),
    "tied embeddings": ("smollm2", {}),
    "embeddings of another class, tied": ("gemma3", {}),
    "an encoder": ("minilm", {}),
    "a dual encoder": ("clip", {}),
}
HOOKS = ("steers by a matrix", "steers by a row", "keeps a term for the loss", "keeps an inner state as the whole loss")
VOCABULARIES = (5, 128, 201)
"""The second rank has no token, has as many as the first, and has fewer."""


def on_model(case, checkpoints, device, load):
    """An embedder's gradient. One item a pass, so that bfloat16 rounds alike on any number of ranks."""
    family, options = MODELS[case][0], dict(MODELS[case][1])
    dtype, fails = options.pop("dtype", torch.float32), options.pop("fails", None)
    lora = LoraSettings(**{"r": 4, "alpha": 8} | {k: v for k, v in options.items() if k in LoraSettings.model_fields})
    load = partial(load, lora=lora, whole_layers=options.pop("whole_layers", False))
    backbone = add_lora(load(family, checkpoints[family], dtype, device=device), **options).to(device)
    backbone.stop_own_dropout()
    rows = parity.PAIRS[:7] if backbone.profile.vision_tower else TEXTS
    args = TrainingArgs(steps=1, batch_size=7, chunk_size=None if fails else 1)
    module = EmbeddingModule(backbone, args, EmbeddingSettings(temperature=0.1), Splits(rows, [], []))
    terminal.forget_warnings()
    if fails and parallel.rank() == 1:
        _run_out_of_memory_once(backbone.model.get_submodule(backbone.profile.language_layers)[1].mlp, fails)
    module.gradient(module.collate_fn()(rows))
    return {"gradient": gradients(module).cpu(), "signature": backbone.signature, "said": terminal.warnings_so_far()}


def with_hook(case, checkpoint, device, load, items):
    """The gradient over some items, with a user's hook on the first layer."""
    backbone, kept = add_lora(load("qwen2_vl", checkpoint, device=device, whole_layers=True)).to(device), []
    layer = backbone.model.get_submodule(backbone.profile.language_layers)[0]
    weight = layer.self_attn.o_proj.base_layer.weight
    module, hook = {
        "steers by a matrix": (layer, lambda _, __, output: output + output @ weight),
        "steers by a row": (layer, lambda _, __, output: output + output * weight[0]),
        "keeps a term for the loss": (layer, lambda _, __, output: kept.append(output @ weight.T)),
        "keeps an inner state as the whole loss": (layer.mlp, lambda _, __, output: kept.append(output)),
    }[case]
    module.register_forward_hook(hook)
    for item in items:
        states = backbone([backbone.collator.prepare(item)])[0]
        sum(each.sin().sum() for each in (kept if "whole" in case else [states, *kept])).backward()
        kept.clear()
    parallel.barrier()
    return torch.cat([each.grad.flatten() for each in backbone.parameters() if each.grad is not None]).cpu()


def items_of(rank):
    return [pair.query for pair in TEXTS[:3][rank::2]]


def feature_folder(checkpoint, device, load, cache):
    backbone = add_lora(load("qwen2_vl", checkpoint, device=device)).to(device)
    with mock.patch("project.models.backbone.FeatureStore") as store:
        backbone.reuse_features(cache, 2**20)
    return store.call_args.args[0].name


def _refusal_of_a_direct_read(checkpoint, device, load):
    backbone = load("smollm2", checkpoint, device=device).to(device)
    head = backbone.model.get_output_embeddings()
    head.forward = lambda hidden: hidden @ head.weight.T
    try:
        check_head(backbone)
    except UserError as error:
        return str(error)


def _run_out_of_memory_once(module, where):
    def fail(*_):
        hook.remove()
        raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(_, __, output):
        fail() if where == "forward" else output.register_hook(fail)

    hook = module.register_forward_hook(watch)


def whole(*arguments, lora=None, whole_layers=False, **options):
    return load_backbone(*arguments, **options)


def sharded(exchange, *arguments, device, lora=None, whole_layers=False, **options):
    def build(where):
        return load_backbone(*arguments, device=where, **options)

    return load_sharded(build, lora, exchange, whole_layers=whole_layers)


def _whole_matrices(checkpoint, device, load):
    """Those that are real at each up_proj of a forward and backward pass, and afterwards."""
    backbone, seen = add_lora(load("qwen2_vl", checkpoint, device=device)).to(device), []
    layers = backbone.model.get_submodule(backbone.profile.language_layers)

    def look(*_):
        real = [name for name, weight in layers.named_parameters() if shard_of(weight) and not weight.isnan().any()]
        seen.append([name.removesuffix(".base_layer.weight") for name in real])

    def watch(_, __, output):
        look(), output.register_hook(look)

    for layer in layers:
        layer.mlp.up_proj.register_forward_hook(watch)
    backbone([backbone.collator.prepare(Item.of("red"))])[0].sum().backward()
    parallel.barrier()
    look()
    return seen


def _growth_by_gathers(exchange):
    """Of the resident set, in layers of 4 MiB, over 60 gathers between which small tensors are kept."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(60))).requires_grad_(False)
    for name, linear in model.named_children():
        (layer := exchange.new_layer({name: 2**20}, torch.float32)).take(name, linear.weight)
        exchange.add(model, name, layer)
    heap.trim()
    before = psutil.Process().memory_info().rss
    kept = model(torch.ones(8, 1024, device=exchange.device, requires_grad=True))
    parallel.barrier()
    return (psutil.Process().memory_info().rss - before) / 2**22, bool(kept.isfinite().all())


def _vocabulary_beside_whole(exchange, tokens):
    """Pairs of a sharded and a plain result, and the refusal of an id past the last. The first rank asks more."""
    torch.manual_seed(0)
    plain = torch.nn.ModuleList([torch.nn.Embedding(tokens, 8), torch.nn.Linear(8, tokens)]).requires_grad_(False)
    plain[1].weight = plain[0].weight
    split = copy.deepcopy(plain.to(exchange.device))
    vocabulary, pairs = ShardedVocabulary(split[0].weight, exchange, is_mapped=False), []
    vocabulary.take_over(split[0]), vocabulary.take_over(split[1])

    def results(layers, ids):
        hidden = layers[0](ids).requires_grad_()
        logits = layers[1](hidden)
        return hidden, logits, *torch.autograd.grad(logits.sin().sum(), hidden)

    for shape in [(2, 7), (0,), (1, 1, 3)] if parallel.is_first() else [(5,)]:
        ids = torch.randint(tokens, shape, dtype=torch.int32).to(exchange.device)
        with torch.autocast(exchange.device.type, torch.bfloat16):  # which a rank that only serves is not under
            ours = results(split, ids)
        pairs += zip(ours, results(plain, ids), strict=True)
    parallel.barrier()
    try:
        split[0](torch.tensor([0, tokens], device=exchange.device))
    except IndexError as error:
        return pairs, str(error)


def _teacher_gap(checkpoint, device, load):
    """Between two askings for the same logits, the second of which comes with another rank's request."""
    backbone, hidden = load("smollm2", checkpoint, device=device).to(device), torch.randn(3, 32, device=device)
    head = head_of(backbone, 300)
    alone = head(hidden) if parallel.is_first() else None
    parallel.barrier()
    together = head(hidden if parallel.is_first() else hidden.repeat(9, 1))
    parallel.barrier()
    return None if alone is None else float((alone - together).abs().max())


def _refusal_of_a_hook(checkpoint, device, load):
    def double(model):
        weight = model.get_parameter("model.language_model.layers.0.mlp.up_proj.weight")
        weight.data = weight.data * 2

    registry.register_hook("double", patch_model=double)
    try:
        load("qwen2_vl", checkpoint, device=device, profile={"hooks": ["double"]})
    except UserError as error:
        return str(error)


if __name__ == "__main__":
    folder, accelerator, rank = sys.argv[1:]
    checkpoints = json.loads(Path(folder, "checkpoints.json").read_text())
    place = Placement(2, int(rank), int(rank), meeting_file=str(Path(folder, "meeting")))
    trainer = TrainerSettings(accelerator=accelerator, devices=2, max_steps=1)
    distributed.join(trainer, place)
    device, qwen = device_of(trainer, place), checkpoints["qwen2_vl"]
    load = partial(sharded, exchange := Exchange(device, prefetch=False))
    outcomes = {"growth": _growth_by_gathers(exchange)} if device.type == "cpu" else {}
    outcomes |= {case: parity.outcome(case, qwen, device, load) for case in parity.CASES}
    outcomes["failure"] = parity.failure(qwen, device, load)
    outcomes["hook"] = _refusal_of_a_hook(qwen, device, load)
    parallel.barrier()
    outcomes |= {tokens: _vocabulary_beside_whole(exchange, tokens) for tokens in VOCABULARIES}
    outcomes |= {case: with_hook(case, qwen, device, load, items_of(int(rank))) for case in HOOKS}
    outcomes["features"] = feature_folder(qwen, device, load, Path(folder, "features"))
    outcomes["reads its weight"] = _refusal_of_a_direct_read(checkpoints["smollm2"], device, load)
    outcomes["teacher gap"] = _teacher_gap(checkpoints["smollm2"], device, load)
    load = partial(sharded, Exchange(device, prefetch=True))  # as on a GPU
    outcomes |= {case: on_model(case, checkpoints, device, load) for case in MODELS}
    outcomes["in parts"] = _whole_matrices(qwen, device, load)
    outcomes["whole layers"] = _whole_matrices(qwen, device, partial(load, whole_layers=True))
    torch.save(outcomes, Path(folder, f"{rank}.pt"))
    distributed.leave()
