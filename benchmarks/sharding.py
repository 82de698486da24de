"""The peak memory of each rank, replicated and sharded. It needs the packages of `make setup`, Linux, and 11 GB.

    python benchmarks/sharding.py [--layers N] [ARGUMENT ...]

It runs the whole `train` command on two CPU ranks with each strategy: loading, two SFT steps, the merge and the final
scoring. The model is a random Qwen2 of 1B parameters: the 32B one's layers at a fifth of their width. It is
stored in float32, the run's dtype, so that a replicated rank makes no second copy. Arguments are added to the command.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

ROOT = Path(__file__).parents[1]
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 5504,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 30464,
    "initializer_range": 0.02,
}
RUN = [
    *("task=sft", "backbone=auto", "backbone.path=model", "data.path=train.jsonl", "data.val=val.jsonl"),
    *("data.test=test.jsonl", "data.batch_size=2", "task.max_new_tokens=1", "task.metric=loss", "lora.r=4"),
    *("trainer.max_steps=2", "trainer.accelerator=cpu", "trainer.devices=2", "trainer.precision=32-true"),
]


def build(folder: Path, layers: int) -> int:
    """Returns the number of parameters."""
    sys.path.insert(0, str(ROOT))
    from transformers import Qwen2ForCausalLM

    from tests import tiny

    model, tokenizer = tiny.chat_model(Qwen2ForCausalLM, num_hidden_layers=layers, **SHAPE)
    model.save_pretrained(folder / "model"), tokenizer.save_pretrained(folder / "model")
    for start, split in enumerate(("train", "val", "test")):
        rows = [{"prompt": f"What is {start} + {each}?", "answer": str(start + each)} for each in range(2)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model.num_parameters()


def peaks(folder: Path, arguments: list[str]) -> list[float]:
    """Each rank's largest resident set in GiB, which the kernel keeps, so that no brief peak is missed."""
    found = {}
    with psutil.Popen([sys.executable, "-m", "project.train", *arguments], cwd=folder) as command:
        while command.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a rank has just ended
                for child in command.children():
                    if "project.training.launch.rank" in (words := child.cmdline()):
                        status = Path(f"/proc/{child.pid}/status").read_text()
                        found[words[-1]] = int(status.split("VmHWM:")[1].split()[0]) / 2**20
            time.sleep(0.1)
    if command.returncode:
        sys.exit(command.returncode)
    return [found[rank] for rank in sorted(found)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=48)
    options, more = parser.parse_known_args()
    with TemporaryDirectory(prefix="vlmtune-sharding-") as scratch, ProcessPoolExecutor(1) as apart:
        folder, measured, losses = Path(scratch), {}, {}
        size = apart.submit(build, folder, options.layers).result()
        apart.shutdown()
        for strategy in ("ddp", "fsdp"):
            arguments = [*RUN, f"trainer.strategy={strategy}", *more]
            shown = [sys.executable, "-m", "project.preview", *arguments]
            preview = subprocess.run(shown, cwd=folder, check=True, capture_output=True, text=True).stdout
            estimate = preview.split("Estimated peak memory: ")[1].split()[0]
            measured[strategy] = peaks(folder, [*arguments, f"hydra.run.dir={strategy}"]), estimate
            losses[strategy] = json.loads((folder / strategy / "result.json").read_text())["scores"]["merged"]["test"]
    print(f"\n{size:,} parameters")
    for strategy, (ranks, estimate) in measured.items():
        listed = " and ".join(f"{each:.3f}" for each in ranks)
        print(f"{strategy:5}{listed} GiB (estimated: {estimate}); merged test loss {losses[strategy]['loss']:.6f}")
    sharded, replicated = measured["fsdp"][0], measured["ddp"][0]
    print(f"The largest sharded peak is {max(sharded) / min(replicated):.1%} of the least replicated.")
