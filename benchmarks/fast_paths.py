"""What each fast path gains: a training step's time without it, over the time with it.

    python benchmarks/fast_paths.py [--dtype bfloat16] [--device cuda] [--seconds N] [--only NAME …]

Each path is timed on a smaller batch of the row of `run.py` where it has most to do. A model with it and one without
take turns at that batch. A path that gains under 3% in both number formats is to be deleted, unless it saves memory.
`nothing` shows the noise. Run nothing else meanwhile.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import ours
import torch
import works
from works import WORKS, Work

from project.core import quiet

Switch = Callable[[], AbstractContextManager[object]]


def patch(name: str, plain: object) -> Switch:
    return partial(mock.patch, f"project.{name}", plain)


def skip(*_: object) -> None:
    pass


CACHED = replace(WORKS["embedding"], batch=8, rows=8)
"""Its first step fills the feature cache, and is not timed."""
UNCACHED = replace(WORKS["embedding_first_epoch"], batch=16, rows=16)
ROLLOUTS = replace(WORKS["opsd_text"], batch=8, rows=8, new_tokens=16)
_LAYERS = "models.speedups.llama_shaped"
PATHS: dict[str, tuple[Work, Switch]] = {
    "nothing": (CACHED, nullcontext),
    "packing": (CACHED, patch("models.speedups.packing.add_hooks", lambda layers: [])),
    "fused_norm": (CACHED, patch(f"{_LAYERS}._normalise", lambda norm, x: type(norm).forward(norm, x))),
    "fused_gate": (CACHED, patch(f"{_LAYERS}._feed_forward", lambda mlp, x: type(mlp).forward(mlp, x))),
    "fused_lora": (CACHED, patch("models.speedups.fused_lora.fuse", skip)),
    "short_attention": (CACHED, patch("models.speedups.attention._SHORT", 0)),
    "states_by_token": (UNCACHED, patch("models.vision.store_by_token", skip)),
    "few_images_a_pass": (UNCACHED, patch("models.vision._CPU_IMAGES", 2**10)),
    "held_casts": (ROLLOUTS, patch("models.speedups.fused_lora.held", nullcontext)),
    "exchanged_factors": (ROLLOUTS, patch("models.speedups.cpu_linear._FEW", range(0))),
    "divergence_in_blocks": (ROLLOUTS, patch("tasks.generation.distillation.divergence._LOGITS_IN_CACHE", 2**40)),
}
"""By name: the work, and what turns the path off."""


class Side:
    """A model and its batch, warmed up by one step."""

    def __init__(self, work: Work, switch: Switch, folder: Path, *, keeps_features: bool) -> None:
        self._work, self._switch, self._saved = work, switch, dict[int, int]()
        with switch():
            self._module, self._rows = ours.build(work, backbone := ours.load(work), works.write_rows(work, folder))
            backbone.reuse_features(folder / "features", 2**30 * keeps_features)
        with torch.autograd.graph.saved_tensors_hooks(self._note, lambda tensor: tensor):
            self.step()
        weights = {weight.untyped_storage().data_ptr() for weight in backbone.parameters()}
        self.activations = sum(size for address, size in self._saved.items() if address not in weights)

    def step(self) -> float:
        """Returns its seconds."""
        with self._switch():
            batch, began = self._module.collate_fn()(list(self._rows)), works.now(self._work)
            self._module.gradient(batch)
            return works.now(self._work) - began

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self._saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()


def measure(name: str, device: str, dtype: str, seconds: float) -> str:
    """A row of the table. The gain is the geometric mean over the rounds, with two standard errors on each side."""
    (work, switch), logs = PATHS[name], list[float]()
    with TemporaryDirectory(prefix="vlmtune-bench-") as scratch:
        side = partial(Side, replace(work, device=device, dtype=dtype), keeps_features=work is CACHED)
        fast, plain = side(nullcontext, Path(scratch)), side(switch, Path(scratch))
        end = time.monotonic() + seconds
        while len(logs) < 2 or time.monotonic() < end:
            took = {each: each.step() for each in ((fast, plain) if len(logs) % 2 else (plain, fast))}
            logs.append(math.log(took[plain] / took[fast]))
    mean, error = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    gain, low, high = (f"{math.expm1(mean + each):.1%}" for each in (0, -error, error))
    kept = f"{fast.activations / plain.activations:.0%}" if work is CACHED else ""  # the others have several graphs
    return f"| `{name}` | {gain} | {low} to {high} | {len(logs)} | {kept} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=180, help="for each path")
    parser.add_argument("--only", nargs="+", choices=PATHS, default=PATHS)
    options = parser.parse_args()
    quiet.configure_environment()
    quiet.silence_libraries()
    print("| Path | Gain | Interval | Rounds | Activations kept, of those without it |\n|---|---|---|---|---|")
    for name in options.only:
        print(measure(name, options.device, options.dtype, options.seconds), flush=True)
