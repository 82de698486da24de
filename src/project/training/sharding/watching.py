"""Telling when a forward or a backward pass comes to a module, and so is about to read its frozen weights.

Autograd goes from the newest node to the oldest, so it is done with one module before it starts another.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from project.models.shards import is_sharded


class Watch:
    """`backward` may be called several times in one pass through the module."""

    def __init__(self, forward: Callable[[], None], backward: Callable[[], None]) -> None:
        self._forward, self._backward, self._seen = forward, backward, WeakSet[nn.Module]()
        self._last: RemovableHandle | None = None

    def over(self, model: nn.Module, path: str, *, hooked: bool) -> None:
        """With `hooked`, the module may get a user's forward hooks, on itself or inside."""
        module, (above, _, name) = model.get_submodule(path), path.rpartition(".")
        if isinstance(module, nn.Linear):  # each adapter puts a wrapper of its own in its place
            model.get_submodule(above).register_forward_pre_hook(lambda at, _: self._attach(at.get_submodule(name)))
        else:
            self._attach(module)
        if hooked:
            module.register_forward_pre_hook(self._allow_for_hooks)

    def _attach(self, module: nn.Module) -> None:
        if module not in self._seen:
            self._seen.add(module)
            module.register_forward_pre_hook(lambda *_: self._forward(), prepend=True)
            module.register_forward_hook(self._expect_backward, prepend=True)

    def _allow_for_hooks(self, layer: nn.Module, _: Any) -> None:
        """A loss may be made of an inner module's output alone, and a hook on the layer may use the layer's weights."""
        for inner in (each for each in layer.modules() if each not in self._seen):
            self._seen.add(inner)
            if is_sharded(inner):
                inner.register_forward_hook(self._expect_backward, prepend=True)
        if self._last:
            self._last.remove()
        self._last = layer.register_forward_hook(self._renew)

    def _renew(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        """A copy of the states is newer than all that the other hooks have made, so autograd comes to it first."""
        if isinstance(output, Tensor):
            output = output.clone() if output.grad_fn else output
        elif type(output) in (tuple, list) and isinstance(output[0], Tensor) and output[0].grad_fn:
            output = type(output)([output[0].clone(), *output[1:]])
        self._expect_backward(layer, inputs, output)
        return output

    def _expect_backward(self, _: nn.Module, __: Any, output: Any) -> None:
        for each in output if isinstance(output, tuple | list) else [output]:
            if isinstance(each, Tensor) and each.grad_fn:
                each.register_hook(lambda _: self._backward())
