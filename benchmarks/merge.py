"""Three rank-16 adapters on every projection: the time against peft's `svd` merge, and the command's peak memory.

    python benchmarks/merge.py speed --peer-layers 2
    python benchmarks/merge.py memory

The adapters are random, and only their shapes are a real model's, so nothing is downloaded. It needs Linux.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from torch import nn

from project.merging.merge import merge
from project.merging.selection import select
from project.merging.settings import MergeSettings, StrategySettings

COUNT, RANK, REPEATS = 3, 16, 3
NAMES = [f"adapter-{seed}" for seed in range(COUNT)]
WEIGHTS = "adapter_model.safetensors"
# The child reads its own peak, because getrusage would also count this process, which it was forked from.
MEASURED = """
import atexit, re, runpy
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
runpy.run_module("project.merge", run_name="__main__", alter_sys=True)
"""


class Shape(NamedTuple):
    layers: int
    hidden: int
    queries: int
    keys: int
    mlp: int

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each one's inputs and outputs."""
        widened = {"q": self.queries, "k": self.keys, "v": self.keys, "gate": self.mlp, "up": self.mlp}
        sizes = {name: (self.hidden, width) for name, width in widened.items()}
        sizes |= {"o": (self.queries, self.hidden), "down": (self.mlp, self.hidden)}
        return {f"{name}_proj": size for name, size in sizes.items()}


SHAPES = {
    "qwen3-0.6b": Shape(28, 1024, 2048, 1024, 3072),
    "qwen2.5-7b": Shape(28, 3584, 3584, 512, 18944),
    "tiny": Shape(3, 64, 128, 64, 192),
}


def write_adapters(root: Path, shape: Shape) -> list[str]:
    """In fp32, as peft trains them. A shape with fewer layers gets the first layers of the same adapters."""
    folders = [root / name for name in NAMES]
    for seed, folder in enumerate(folders):
        LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=list(shape.projections())).save_pretrained(str(folder))
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for layer in range(shape.layers):
            for name, (inputs, outputs) in shape.projections().items():
                for factor, size in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                    key = f"base_model.model.layers.{layer}.{name}.lora_{factor}.weight"
                    tensors[key] = 0.02 * torch.randn(size, generator=generator)
        save_file(tensors, folder / WEIGHTS)
    return list(map(str, folders))


def time_ours(inputs: list[str], output: Path, strategy: str) -> float:
    """From files to files, the median of a few."""
    settings, times = MergeSettings(rank=RANK), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        merge(select(inputs, settings), output, StrategySettings.parse({"name": strategy}), settings)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def load_peer(inputs: list[str], shape: Shape) -> PeftModel:
    layers = [
        nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in shape.projections().items()})
        for _ in range(shape.layers)
    ]
    base = nn.ModuleDict({"layers": nn.ModuleList(layers)})
    model = PeftModel.from_pretrained(base, inputs[0], adapter_name=NAMES[0])
    for folder, name in zip(inputs[1:], NAMES[1:], strict=True):
        model.load_adapter(folder, adapter_name=name)
    return model


@torch.no_grad()
def disagreement(peer: PeftModel, adapter: str, ours: Path) -> float:
    """The worst relative difference between its updates and ours, whose scale is folded into B."""
    tensors, worst = load_file(ours / WEIGHTS), 0.0
    for name, module in peer.named_modules():
        if hasattr(module, "lora_A"):
            update = tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
            worst = max(worst, float((module.get_delta_weight(adapter) - update).norm() / update.norm()))
    return worst


def run_command(inputs: list[str], output: Path, *settings: str) -> str:
    arguments = [f"inputs=[{','.join(inputs)}]", f"output={output}", *settings]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", MEASURED, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    seconds, peak = time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024
    return f"the whole command, {' '.join(settings)}: {seconds:.1f} s, peak memory {peak / 1e9:.2f} GB"


def speed(root: Path, shape: Shape, peer_layers: int) -> None:
    inputs = write_adapters(root / "all", shape)
    ours = {strategy: time_ours(inputs, root / strategy, strategy) for strategy in ("linear", "slerp")}
    for strategy, seconds in ours.items():
        print(f"{strategy}, all {shape.layers} layers, with reading and writing: {seconds:.2f} s")
    print(run_command(inputs, root / "command", f"merge.rank={RANK}"))
    part = shape._replace(layers=peer_layers)
    peer = load_peer(write_adapters(root / "part", part), part)
    for name, full in (("default", True), ("thin", False)):
        start = time.perf_counter()
        peer.add_weighted_adapter(NAMES, [1 / COUNT] * COUNT, name, "svd", svd_rank=RANK, svd_full_matrices=full)
        seconds = time.perf_counter() - start
        whole = seconds * shape.layers / peer_layers
        print(
            f"peft svd, svd_full_matrices={full}, {peer_layers} layer(s), arithmetic only: {seconds:.2f} s, so "
            f"{whole:.1f} s for all; {whole / ours['linear']:.0f}× linear, {whole / ours['slerp']:.0f}× slerp; "
            f"differs from linear by {disagreement(peer, name, root / 'linear'):.0e}"
        )


def memory(root: Path, shape: Shape) -> None:
    inputs = write_adapters(root, shape)
    for rank in ("null", RANK):
        print(run_command(inputs, root / "merged", f"merge.rank={rank}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--shape", choices=SHAPES, help="by default qwen3-0.6b for speed, and qwen2.5-7b for memory")
    parser.add_argument("--peer-layers", type=int, help="time peft on this many layers and scale up; by default all")
    options = parser.parse_args()
    name = options.shape or ("qwen3-0.6b" if options.measure == "speed" else "qwen2.5-7b")
    shape = SHAPES[name]
    if options.peer_layers is not None and not 0 < options.peer_layers <= shape.layers:
        parser.error(f"--peer-layers must be from 1 to {shape.layers}")
    print(f"{COUNT} adapters of rank {RANK}, shape {name}, {torch.get_num_threads()} thread(s)")
    with TemporaryDirectory() as root:
        if options.measure == "speed":
            speed(Path(root), shape, options.peer_layers or shape.layers)
        else:
            memory(Path(root), shape)


if __name__ == "__main__":
    main()
