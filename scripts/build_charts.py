"""Draw the embedded bar-chart questions: `python scripts/build_charts.py [--output DIR] [--seed N]`."""

import argparse
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

DEFAULT_OUTPUT = Path(__file__).resolve().parents[1] / "src/project/data/sets/charts"
SPLITS = {"test": 200, "val": 64, "train": 320}  # train comes last, so that resizing it leaves the others alone
COLORS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 80, 220),
    "yellow": (245, 220, 20),
    "purple": (140, 50, 180),
    "orange": (255, 135, 0),
}
REASONING = {
    "tallest": "Comparing the heights of the four bars, the {color} one reaches highest.",
    "shortest": "Comparing the heights of the four bars, the {color} one ends lowest.",
    "leftmost": "Reading the four bars from left to right, the first one is {color}.",
    "rightmost": "Reading the four bars from left to right, the last one is {color}.",
}

SIZE = 256
BARS = 4
AXIS_X, AXIS_Y = 20, 236
BAR_WIDTH, BAR_PITCH, BAR_MARGIN = 40, 54, 12
HEIGHTS = range(30, 216)
MIN_HEIGHT_GAP = 30


@dataclass(frozen=True)
class Chart:
    """Bars from left to right; heights are in pixels."""

    colors: tuple[str, ...]
    heights: tuple[int, ...]

    def box(self, bar: int) -> tuple[int, int, int, int]:
        """Pixels x0, y0, x1, y1, with exclusive ends."""
        left = AXIS_X + BAR_MARGIN + bar * BAR_PITCH
        return left, AXIS_Y - self.heights[bar], left + BAR_WIDTH, AXIS_Y

    def draw(self) -> Image.Image:
        image = Image.new("P", (SIZE, SIZE), "white")
        pen = ImageDraw.Draw(image)
        pen.line([(AXIS_X, 12), (AXIS_X, AXIS_Y), (SIZE - 10, AXIS_Y)], fill="black", width=2)
        for y in range(AXIS_Y, 12, -40):
            pen.line([(AXIS_X - 5, y), (AXIS_X, y)], fill="black", width=2)
        for bar, color in enumerate(self.colors):
            x0, y0, x1, y1 = self.box(bar)
            pen.rectangle((x0, y0, x1 - 1, y1 - 1), fill=COLORS[color])
        return image


def asked_bar(kind: str, heights: tuple[int, ...]) -> int:
    return {
        "tallest": heights.index(max(heights)),
        "shortest": heights.index(min(heights)),
        "leftmost": 0,
        "rightmost": BARS - 1,
    }[kind]


def sample_heights(rng: random.Random, used: set[tuple[int, ...]]) -> tuple[int, ...]:
    """Clearly different heights that no earlier chart has, so that none recurs even in other colours."""
    while True:
        heights = tuple(rng.sample(HEIGHTS, BARS))
        if heights not in used and all(b - a >= MIN_HEIGHT_GAP for a, b in itertools.pairwise(sorted(heights))):
            used.add(heights)
            return heights


def balanced_questions(rng: random.Random, count: int) -> list[tuple[str, str]]:
    """Shuffled (kind, answer) pairs in which kinds, answers and their pairings are each as even as `count` allows."""
    kinds, colors = list(REASONING), list(COLORS)
    # The two cycles realign after 12 rows; shifting the colours by one then reaches the other 12 pairings.
    questions = [(kinds[i % len(kinds)], colors[(i + i // 12) % len(colors)]) for i in range(count)]
    rng.shuffle(questions)
    return questions


def write_split(output: Path, split: str, rng: random.Random, used: set[tuple[int, ...]]) -> None:
    lines = []
    for index, (kind, answer) in enumerate(balanced_questions(rng, SPLITS[split])):
        heights = sample_heights(rng, used)
        bar = asked_bar(kind, heights)
        colors = rng.sample([color for color in COLORS if color != answer], BARS - 1)
        colors.insert(bar, answer)
        chart = Chart(tuple(colors), heights)
        image = f"images/{split}-{index:03d}.png"
        chart.draw().save(output / image, optimize=True)
        row = {
            "prompt": f"What color is the {kind} bar?",
            "image": image,
            "answer": answer,
            "hint": REASONING[kind].format(color=answer),
            "visual_fact": f"The {kind} bar is {answer}.",
            "evidence_bbox": [round(edge / SIZE, 4) for edge in chart.box(bar)],
        }
        lines.append(json.dumps(row) + "\n")
    (output / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    images = args.output / "images"
    images.mkdir(parents=True, exist_ok=True)
    rng = random.Random(args.seed)
    used: set[tuple[int, ...]] = set()
    for split in SPLITS:
        for stale in images.glob(f"{split}-[0-9][0-9][0-9].png"):
            stale.unlink()
        write_split(args.output, split, rng, used)


if __name__ == "__main__":
    main()
