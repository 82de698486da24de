"""One layer's frozen matrices, split over the ranks by torch's FSDP2."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

_ALIGNMENT = 256
"""Each matrix starts at a multiple of this many numbers, since fast kernels need aligned addresses."""


class ShardedLayer:
    """FSDP holds the matrices end to end in a module of their own, which is never called, and lends them to the model.

    So peft and the speed-ups see plain parameters, and a gather takes one block of memory, which leaves no holes. FSDP
    refills the same storage each time, which is how the weights that autograd has saved come back for the backward
    pass. Between gathers, a weight is one NaN in the weight's shape, so that no other use of it goes unseen.
    """

    def __init__(
        self, sizes: Mapping[str, int], dtype: torch.dtype, mesh: DeviceMesh, device: torch.device, *, in_place: bool
    ) -> None:
        """`sizes` has how many numbers each matrix has, by name. Their values come through `take`."""
        self._starts, length = dict[str, int](), 0
        for name, size in sizes.items():
            self._starts[name], length = length, length + padded(size, _ALIGNMENT)
        length = padded(length, mesh.size())
        self.bytes, self._first = length * dtype.itemsize, mesh.get_local_rank() * length // mesh.size()
        holder: Any = nn.Module()
        holder.flat = nn.Parameter(torch.empty(length, dtype=dtype, device="meta"), requires_grad=False)
        fully_shard(holder, mesh=mesh)
        self._holder = holder.to_empty(device=device)
        if in_place:
            holder.set_custom_all_gather(_InPlace(lambda: self._whole))
        self._whole: Tensor | None = None
        self._nan = torch.full((), torch.nan, dtype=dtype, device=device)
        self._weights: dict[str, nn.Parameter] = {}

    def take(self, name: str, weight: nn.Parameter) -> None:
        """Keeps this rank's part of a whole weight, and frees the rest."""
        mine, offset = self._holder.flat.to_local(), self._starts[name] - self._first
        start, end = max(0, offset), min(len(mine), offset + weight.numel())
        if start < end:
            mine[start:end] = weight.data.flatten()[start - offset : end - offset]
        weight.data, self._weights[name] = self._nan.expand_as(weight), weight

    def holds(self, name: str, weight: Tensor | None) -> bool:
        """Whether the weight is as `take` left it."""
        if name not in self._weights or self._weights[name] is not weight:
            return False
        return self._weights[name].data_ptr() == self._nan.data_ptr() and bool(self._nan.isnan())

    def prefetch(self) -> None:
        self._holder.unshard(async_op=True)

    def gather(self) -> None:
        self._holder.unshard()  # after a prefetch, it only waits
        self._whole = whole = self._holder.flat.data
        for name, weight in self._weights.items():
            weight.data = whole.narrow(0, self._starts[name], weight.numel()).view(weight.shape)

    def release(self) -> None:
        for weight in self._weights.values():
            weight.data = self._nan.expand_as(weight)
        self._holder.reshard()


class _InPlace:
    """An all-gather into the storage that FSDP would copy its result to, once a first gather has shown which that is.

    That saves a layer's worth of buffer. On a GPU the buffer is where the next layer arrives while this one computes.
    """

    def __init__(self, whole: Callable[[], Tensor | None]) -> None:
        self._whole = whole

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (whole := self._whole()) is None:
            return torch.empty(size, dtype=dtype, device=device)
        whole.untyped_storage().resize_(whole.nbytes)
        return whole.data

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> None:
        """FSDP has put this rank's part in its place. gloo's own all-gather would fill a further buffer."""
        for rank, part in enumerate(output_tensor.chunk(group.size())):
            dist.broadcast(part, group=group, group_src=rank)


def padded(size: int, multiple: int) -> int:
    return size + -size % multiple
