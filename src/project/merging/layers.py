"""Merging one layer's low-rank updates."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from project.merging import dense, lowrank
from project.merging.dense import Dense
from project.merging.lowrank import LowRank
from project.merging.method import Method
from project.merging.report import Trace
from project.merging.strategies import norm


def merge_updates(name: str, updates: Sequence[LowRank], method: Method, rank: int | None) -> tuple[LowRank, Trace]:
    """Without `rank`, the result has the summed rank. That holds all of it, unless the strategy is element-wise."""
    gram = lowrank.gram(updates)
    if method.is_elementwise:
        whole = _dense(name, updates)
        merged = dense.joined(method.pieces(whole, gram), whole.size)
        size = sum(float(piece.double().square().sum()) for piece in merged.split(dense.PIECE))
        summed = sum(update.rank for update, weight in zip(updates, method.weights, strict=True) if weight)
        update, cut = lowrank.factorise(merged.reshape(updates[0].shape), rank or summed or 1)
    else:
        coefficients = method.coefficients(gram)
        exact, size = lowrank.combine(updates, coefficients.tolist()), norm(gram, coefficients) ** 2
        update, cut = lowrank.truncate(exact, rank or exact.rank)
    return update, Trace(gram, size, cut)


def merge_factors(name: str, updates: Sequence[LowRank], method: Method, rank: int | None) -> tuple[LowRank, Trace]:
    """The strategy on the As and on the Bs apart. The updates must be of one rank."""
    up = _merge_whole(f"{name}.B", [update.up for update in updates], method)
    merged = LowRank(up, _merge_whole(f"{name}.A", [update.down for update in updates], method))
    gram = lowrank.gram(updates)
    if method.is_elementwise:
        size = drift = 0.0
        for exact, piece in zip(method.pieces(_dense(name, updates), gram), merged.pieces(), strict=True):
            size += float(exact.square().sum())
            drift += float((exact - piece).square().sum())
    else:
        coefficients = method.coefficients(gram)
        difference = lowrank.combine([each.double() for each in (*updates, merged)], [*coefficients.tolist(), -1])
        size, drift = norm(gram, coefficients) ** 2, max(0.0, float(lowrank.inner(difference, difference)))
    update, cut = lowrank.truncate(merged, rank or merged.rank)
    return update, Trace(gram, size, cut, drift)


def _dense(name: str, updates: Sequence[LowRank]) -> Dense:
    return Dense(name, math.prod(updates[0].shape), [update.pieces for update in updates])


def _merge_whole(name: str, tensors: Sequence[Tensor], method: Method) -> Tensor:
    flat = Dense(name, tensors[0].numel(), [partial(tensor.flatten().split, dense.PIECE) for tensor in tensors])
    return dense.joined(method.pieces(flat, flat.gram()), flat.size).reshape(tensors[0].shape)
