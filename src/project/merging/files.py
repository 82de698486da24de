"""Reading an input's files, with errors that name them."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from project.errors import UserError


class TensorFile:
    """A safetensors file whose tensors are read one at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} can't be read ({error}). Restore it from a copy, or leave it out.") from error
        names = self._file.keys()
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in names}

    def read(self, name: str) -> Tensor:
        """One tensor, in its stored dtype."""
        tensor: Tensor = self._file.get_tensor(name)
        if not tensor.isfinite().all():
            raise UserError(f"{self.path} has NaN or infinite values in {name}. Leave this input out of the merge.")
        return tensor


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object that another library wrote."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be read ({error}). Restore it from a copy, or leave it out.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Restore it from a copy, or leave it out.")
    return content
