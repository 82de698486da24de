"""Having transformers read a checkpoint one weight at a time.

A mapped file would keep all that was read of it in the process's memory. transformers has no option against that, and
no public mark on the weights that it has read: these are the two uses of its private names.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self
from unittest import mock

from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

Shapes = Collection[tuple[int, ...]]


@contextmanager
def each_loaded_weight(take: Callable[[str, nn.Parameter], None], mapped: Shapes) -> Iterator[set[int]]:
    """Calls `take` with each weight and its name, before the next is read.

    Tensors of the `mapped` shapes stay mapped, as they do without sharding. The set gets their addresses.
    """
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}
    addresses: set[int] = set()

    def note_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
        parents[child] = parent, name

    def note_weight(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if getattr(weight, "_is_hf_initialized", False) and not weight.is_meta:
            while module in parents:
                module, above = parents[module]
                name = f"{above}.{name}"
            take(name, weight)

    with (
        register_module_module_registration_hook(note_parent),
        register_module_parameter_registration_hook(note_weight),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch("transformers.modeling_utils.safe_open", partial(_File, mapped, addresses)),
    ):
        yield addresses


class _File:
    """In the place of `safe_open`."""

    def __init__(self, mapped: Shapes, addresses: set[int], *arguments: Any, **options: Any) -> None:
        self._shapes, self._addresses = mapped, addresses
        self._mapped: Any = safe_open(*arguments, **options)
        self._read: Any = safe_open(*arguments, **options | {"backend": "pread"})

    def get_slice(self, key: str) -> Any:
        if tuple(self._read.get_slice(key).get_shape()) not in self._shapes:
            return self._read.get_slice(key)
        self._addresses.add(self._mapped.get_tensor(key).data_ptr())
        return self._mapped.get_slice(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._read, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._mapped.__exit__(*error)
        self._read.__exit__(*error)
