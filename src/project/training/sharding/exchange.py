"""Gathering each sharded layer while it is at work, though the ranks make different passes.

An all-gather needs every rank, and FSDP's own hooks would hang as soon as one rank made a pass more than another. So
the ranks vote first, on the CPU. Each names the layer that it needs, or none if it is waiting at a collective, and all
gather the layer of the rank that is furthest into its pass. That rank goes on, and the others vote again. So ranks fall
into step at the start of each pass, and every rank does the same gathers in the same order.

A rank may also ask for a service, such as the logits of the tokens that each rank holds. That wins any vote, so ranks
with fewer chunks of logits wait for the others, and all begin the backward pass together.

A layer here is any module that is gathered at once: a decoder layer, its attention, or one linear layer of its MLP.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from project.core import heap
from project.core.errors import if_out_of_memory
from project.models.shards import GATHERED
from project.tasks import parallel
from project.training.launch.distributed import PATIENCE
from project.training.sharding.layer import ShardedLayer
from project.training.sharding.watching import Watch

_NONE = -1
_OUT_OF_MEMORY = "Out of memory while the ranks exchanged shards. Lower data.chunk_tokens, or use more ranks."
"""The ranks are out of step then, so it can't be tried again."""


@dataclass(frozen=True)
class Service:
    """What a rank works out from its own shard, for any rank that asks."""

    nothing: Tensor
    """A request with no rows."""
    answer: Callable[[Tensor], Tensor]
    """Gives one row for each row of a request."""


class Exchange:
    """The sharded layers of all of a run's models. Every rank makes one, and adds the same layers in the same order."""

    def __init__(self, device: torch.device, *, prefetch: bool | None = None) -> None:
        """With `prefetch`, the default on a GPU, the next layer is gathered while the present one computes."""
        self.device, self._prefetches = device, device.type != "cpu" if prefetch is None else prefetch
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        self._voters: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
        self._layers: list[ShardedLayer] = []
        self._services: list[Service] = []
        self._present: ShardedLayer | None = None
        self._coming: ShardedLayer | None = None
        self._room: Tensor | None = None
        parallel.serve_with(self.serve)

    def new_layer(self, sizes: Mapping[str, int], dtype: torch.dtype) -> ShardedLayer:
        """To fill with weights, and then `add`."""
        in_place = self.device.type == "cpu" and not self._prefetches
        return ShardedLayer(sizes, dtype, self.mesh, self.device, in_place=in_place)

    def add(self, model: nn.Module, path: str, layer: ShardedLayer, *, hooked: bool = False) -> None:
        """`layer` has the frozen weights of the module at `path`, whole during its forward and backward passes."""
        index = len(self._layers)
        self._layers.append(layer)
        if self.device.type == "cpu":  # or the holes that gathers leave would outgrow the whole model
            heap.keep_off(min(each.bytes for each in self._layers))
        Watch(partial(self._need, index, index), partial(self._need_again, index)).over(model, path, hooked=hooked)

    def offer(self, service: Service) -> int:
        """Returns its number, for `ask`."""
        self._services.append(service)
        return len(self._services) - 1

    def ask(self, number: int, request: Tensor, counts: list[int]) -> Tensor:
        """The answer to each row. The first `counts[0]` rows go to the first rank, and so on."""
        position = 2 * len(self._layers) + number
        while (furthest := self._vote(position)) != position:
            self._follow(furthest)
        return self._trade(self._services[number], request, counts)

    def serve(self) -> None:
        """Does what the other ranks need, until every rank has come here."""
        while (furthest := self._vote(_NONE)) != _NONE:
            self._follow(furthest)
        self._hold(None, None)

    def _need(self, index: int, position: int) -> None:
        while self._follow(self._vote(position)) != index:
            pass

    def _need_again(self, index: int) -> None:
        """For the backward pass."""
        if self._present is not self._layers[index]:
            self._need(index, 2 * len(self._layers) - 1 - index)

    def _vote(self, position: int) -> int:
        """Returns the furthest. Positions count up through the forward pass, the backward pass and the services."""
        ballot = torch.tensor(position)
        dist.all_reduce(ballot, dist.ReduceOp.MAX, self._voters)
        return int(ballot)

    def _follow(self, position: int) -> int | None:
        """Does this rank's part for the position that has won. Returns the layer gathered, if any."""
        count = len(self._layers)
        if position >= 2 * count:
            service = self._services[position - 2 * count]
            self._trade(service, service.nothing, [0] * self.mesh.size())
            return None
        index, step = (position, 1) if position < count else (2 * count - 1 - position, -1)
        self._hold(self._at(index), self._at(index + step) if self._prefetches else None)
        return index

    def _at(self, index: int) -> ShardedLayer | None:
        return self._layers[index] if 0 <= index < len(self._layers) else None

    def _hold(self, layer: ShardedLayer | None, following: ShardedLayer | None) -> None:
        if layer is self._present:
            return
        with self._using_room():
            if self._present:
                self._present.release()
            if self._coming and self._coming is not layer:
                self._coming.gather()
                self._coming.release()
            self._present, self._coming = layer, following
            if layer:
                layer.gather()
            if following:
                following.prefetch()

    @torch.no_grad()
    def _trade(self, service: Service, request: Tensor, counts: list[int]) -> Tensor:
        """Each rank's request is answered by itself, so that its bits don't depend on the others'."""
        dist.all_to_all_single(coming := torch.tensor(counts), torch.tensor(counts), group=self._voters)
        self._hold(None, None)
        with self._using_room(), torch.autocast(self.device.type, enabled=False):  # or the ranks' dtypes might differ
            asked = _all_to_all(request.to(service.nothing.dtype), counts, sizes := coming.tolist()).split(sizes)
            return _all_to_all(torch.cat(list(map(service.answer, asked))), sizes, counts)

    @contextmanager
    def _using_room(self) -> Iterator[None]:
        """What an exchange needs is set aside between exchanges, so that it is a pass that runs out of memory."""
        self._room = None
        with if_out_of_memory(_OUT_OF_MEMORY):
            yield
        held = sum(each.bytes for each in (self._present, self._coming) if each)
        with suppress(torch.OutOfMemoryError):
            room = GATHERED * max(each.bytes for each in self._layers) - held
            self._room = torch.empty(room, dtype=torch.uint8, device=self.device)


def _all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
    return arrived
