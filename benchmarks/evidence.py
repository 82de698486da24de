"""What merging buys: over several seeds, the last and the best checkpoint against each merge, on the test split.

    python scripts/build_emoji.py --all --output outputs/emoji
    python benchmarks/evidence.py FOLDER -- data.path=outputs/emoji collator.image_size=256 trainer.max_epochs=1

The arguments after `--` are those of `python -m project.train`. Run it again, and it carries on where it was stopped.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import stats

MERGES = {
    "linear": ("linear-top3", ["merge=linear"]),
    "karcher": ("karcher-top3", ["merge=karcher"]),
    "slerp, `space=factors`": ("slerp-top3-factors", ["merge.space=factors"]),
    "slerp, greedy": ("slerp-top3-greedy", ["merge.greedy=true"]),
}
# One process scores all of a run's merges, and so loads its model once.
MERGE_ALL = """
import json, sys
from project import merge
from project.cli.command import run_command
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["merge", *arguments]
    run_command(merge.main, "merge")
sys.exit(not merge.jobs.conclude())
"""


def run_seed(folder: Path, seed: int, arguments: list[str]) -> dict[str, Path]:
    """The file of each model's scores."""
    run = folder / f"seed-{seed}"
    fixed = [f"seed={seed}", f"hydra.run.dir={run}", "resume=auto", f"backbone.feature_cache_dir={folder / 'features'}"]
    files = {"base": "base", "last": "last", "best": "best", "slerp": "merged"}
    scores = {name: run / f"scores/{stem}.json" for name, stem in files.items()}
    scores |= {name: run / f"merges/{stem}/scores/merged.json" for name, (stem, _) in MERGES.items()}
    subprocess.run([sys.executable, "-m", "project.train", *arguments, *fixed], check=True)
    if due := [[f"inputs={run}", "score=true", *of] for name, (_, of) in MERGES.items() if not scores[name].exists()]:
        subprocess.run([sys.executable, "-c", MERGE_ALL, json.dumps(due)], check=True)
    return scores


def interval(gaps: np.ndarray) -> tuple[float, float]:
    """95%, for paired differences (seeds, queries). Both are samples, so their variances add up.

    It is a t interval with Satterthwaite's degrees of freedom, since a bootstrap over five seeds would be too narrow.
    """
    variances, counts = np.array([stats.sem(gaps.mean(1)), stats.sem(gaps.mean(0))]) ** 2, np.array(gaps.shape)
    if not variances.any():
        return gaps.mean(), gaps.mean()
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return stats.t.interval(0.95, freedom, gaps.mean(), variances.sum() ** 0.5)


def table(runs: list[dict[str, Path]], metric: str) -> str:
    values = {
        name: np.array([[row[metric] for row in json.loads(run[name].read_text())["test"]["rows"]] for run in runs])
        for name in runs[0]
    }
    lines = [f"| Model | Test `{metric}` ± standard error over seeds | Less best | Less last |", "|---|---|---|---|"]
    for name, found in values.items():
        cells = [name, f"{found.mean():.3f} ± {stats.sem(found.mean(1)):.3f}"]
        for other in ("best", "last"):
            gaps = found - values[other]
            cells.append("" if name == other else "{:+.3f} ({:+.3f} to {:+.3f})".format(gaps.mean(), *interval(gaps)))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    options, rest = parser.parse_known_args()
    given = [each for each in rest if each != "--"]
    runs = [run_seed(options.folder.absolute(), seed, given) for seed in range(options.seeds)]
    print(*(table(runs, metric) for metric in ("mrr", "recall_at_1")), sep="\n\n")
    merges = [json.loads((run["base"].parents[1] / "merged/merge.json").read_text()) for run in runs]
    print("\nWidest angle between merged checkpoints:", [round(np.max(merge["angles"]).item(), 1) for merge in merges])
