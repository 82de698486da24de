"""Kills a run with SIGKILL at seeded random moments, resumes it each time, and compares it with an unbroken run.

python scripts/kill_and_resume.py FOLDER --kills 10 -- data.max_rows=32 data.batch_size=4 trainer.max_steps=60

The arguments after `--` are those of `python -m project.train`. Every step is saved, so that many kills land in a save.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def saved_step(run: Path) -> int:
    with suppress(OSError):
        return int(json.loads((run / "checkpoints/last/progress.json").read_text())["step"])
    return 0


def start(run: Path, arguments: list[str]) -> "subprocess.Popen[bytes]":
    always = [f"hydra.run.dir={run}", "resume=auto", "trainer.checkpoint_minutes=1e-9"]
    return subprocess.Popen([sys.executable, "-m", "project.train", *arguments, *always], stdout=subprocess.DEVNULL)


def wait_for_step(process: "subprocess.Popen[bytes]", run: Path, step: int) -> None:
    while saved_step(run) < step and process.poll() is None:
        time.sleep(0.002)


def compare(folder: Path, arguments: list[str], kills: int, seed: int) -> bool:
    unbroken, killed = folder / "unbroken", folder / "killed"
    process = start(unbroken, arguments)
    wait_for_step(process, unbroken, 1)
    began = time.monotonic()
    if process.wait():
        raise SystemExit("The unbroken run failed.")
    steps = saved_step(unbroken)
    seconds_a_step = (time.monotonic() - began) / steps

    chance = random.Random(seed)
    for step in sorted(chance.sample(range(1, steps + 1), kills)):
        process = start(killed, arguments)
        wait_for_step(process, killed, max(step, min(steps, saved_step(killed) + 1)))
        time.sleep(chance.uniform(0, seconds_a_step))
        process.kill()
        if process.wait() >= 0:
            raise SystemExit(f"The run ended by itself, with status {process.returncode}. Give it more steps.")
        drafts = [draft.name for draft in killed.glob("checkpoints/.*")]
        print(f"Killed with step {saved_step(killed)} saved" + f", while writing {' '.join(drafts)}" * bool(drafts))
    if start(killed, arguments).wait():
        raise SystemExit("The last resume failed.")
    files = [file.relative_to(unbroken) for file in unbroken.glob("[!.]*/**/*.safetensors")]
    differing = [str(file) for file in files if (unbroken / file).read_bytes() != (killed / file).read_bytes()]
    print(f"These differ: {', '.join(differing)}" if differing else f"All {len(files)} weight files are identical.")
    return bool(files) and not differing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the two runs")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options, rest = parser.parse_known_args()
    sys.exit(not compare(options.folder, [each for each in rest if each != "--"], options.kills, options.seed))
