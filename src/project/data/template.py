"""A model's chat template, applied so that the user's text stays text."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from project.errors import UserError

_TEXT_SLOT = "\ue000text\ue000"  # stands in for the user's text, which never passes through Jinja


class Template:
    """Tokenises one user turn with the generation prompt after it."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.image_token: str | None = getattr(processor, "image_token", None)
        self._frames: dict[tuple[bool, ...], list[str]] = {}
        controls = [
            re.escape(token.content)
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        ]
        self._inside_control = re.compile(f"(?={'|'.join(controls) or '(?!)'}).", re.DOTALL)

    def tokenise(self, parts: Sequence[str | None]) -> list[list[int]]:
        """The ids before, between and after the images, which are the `None` parts."""
        frame = self._frame(tuple(part is None for part in parts))
        runs = [[frame[0]]]
        for part, following in zip(parts, frame[1:], strict=True):
            if part is None:
                runs.append([following])
                continue
            # A control token that the user spelled is tokenised in two halves, and so as ordinary text.
            cuts = [0, *(match.end() for match in self._inside_control.finditer(part)), len(part)]
            runs[-1][-1] += part[: cuts[1]]
            runs[-1] += [part[start:end] for start, end in pairwise(cuts[1:])]
            runs[-1][-1] += following
        encoded = (self.tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"] for pieces in runs)
        return [[token for piece in run for token in piece] for run in encoded]

    def _frame(self, is_image: tuple[bool, ...]) -> list[str]:
        """The template's own text around the parts of a turn of this shape."""
        if is_image not in self._frames:
            content: Any = _TEXT_SLOT
            if self.image_token:
                content = [{"type": "image"} if image else {"type": "text", "text": _TEXT_SLOT} for image in is_image]
            rendered = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
            )
            pieces = re.split(f"({_TEXT_SLOT}|{re.escape(self.image_token or _TEXT_SLOT)})", rendered)
            if tuple(slot != _TEXT_SLOT for slot in pieces[1::2]) != is_image:
                raise UserError(
                    "The checkpoint's chat template drops or reorders the text and images of a turn. "
                    "Set backbone.path to a checkpoint whose template keeps them in order."
                )
            self._frames[is_image] = pieces[::2]
        return self._frames[is_image]
