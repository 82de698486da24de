"""What no real row reaches. Past these, reading stops before it costs time or memory."""

ROW_BYTES = 64 * 2**20
IMAGE_BYTES = 512 * 2**20
NESTING = 32


def too_long() -> str:
    return f"it is longer than {ROW_BYTES // 2**20} MB. Check that each row ends, and give images by their paths."


def too_deep() -> str:
    return f"its lists and objects nest more than {NESTING} deep. Flatten them."


def too_heavy(image: str) -> str:
    return f"{image} is larger than {IMAGE_BYTES // 2**20} MB. Shrink it."


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(NESTING):
        level = [
            inner
            for outer in level
            if isinstance(outer, list | dict)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return any(isinstance(inner, list | dict) for inner in level)
