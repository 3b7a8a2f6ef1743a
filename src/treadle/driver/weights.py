"""Putting constants into an artifact, each once and one at a time, and getting them out again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from treadle import dtype as dt
from treadle.driver.function import Function, build
from treadle.driver.manifest import ConstantRecord, parse_script
from treadle.driver.unit import Packing
from treadle.ir.expr import Buffer, as_indices, static
from treadle.ir.graph import Constant, TensorType, Value
from treadle.lowering.graph.launches import Place
from treadle.runtime.artifact import ArtifactWriter


class WeightStore:
    """Writes one array of weights, the `segment`th of its model. The earlier ones hold what is `stored` already."""

    def __init__(
        self, writer: ArtifactWriter, segment: int, stored: Mapping[Constant, ConstantRecord], threads: int
    ) -> None:
        self._writer, self._segment, self._threads = writer, segment, threads
        self._records = dict(stored)
        self._packed: dict[tuple, list[Place]] = {}

    def arguments(self, packing: Packing, args: Sequence[Value]) -> list[int | Sequence[int]]:
        """Stores the weights of a call, and returns the unit's arguments. No value in `args` is a view."""
        sources = tuple(args[index] for index in packing.sources)
        key = id(packing), sources
        if key not in self._packed:
            self._packed[key] = self._pack(packing, args)
        for index in packing.kept:
            if isinstance(arg := args[index], Constant):
                self._store_plain(arg)
        return [*self._packed[key], *packing.kept]

    def record(self, constant: Constant) -> ConstantRecord:
        """How to get a constant back. It is stored now if that cannot be done from what the kernels read."""
        if constant not in self._records:
            self._store_plain(constant)
        return self._records[constant]

    def plain_place(self, constant: Constant) -> Sequence[int]:
        self._store_plain(constant)
        return self._records[constant]["place"]

    def _store_plain(self, constant: Constant) -> None:
        if constant not in self._records or "unpack" in self._records[constant]:
            from treadle.driver.precomputing import elements_of

            self._records[constant] = _describe(constant, self._add(elements_of(constant, self._threads)))

    def _pack(self, packing: Packing, args: Sequence[Value]) -> list[Place]:
        if packing.native is None:
            return []
        constants = {index: arg for index, arg in enumerate(args) if isinstance(arg, Constant)}
        sources = [constants[index].numpy().reshape(_shape(buffer)) for index, buffer in packing.sources.items()]
        arrays = [np.zeros(_shape(buffer), dt.to_numpy(buffer.dtype)) for buffer in packing.prepared]
        packing.native.run(packing.native.prepare([*sources, *arrays]))
        places = dict(zip(packing.prepared, map(self._add, arrays)))
        for buffer, (index, script) in packing.unpackers.items():
            if constants[index] not in self._records:
                self._records[constants[index]] = _describe(constants[index], places[buffer])
                self._records[constants[index]]["unpack"] = script
        return list(places.values())

    def _add(self, array: np.ndarray) -> Place:
        return Place(self._segment, self._writer.add_weight(array))


def stored_constant(name: str, record: ConstantRecord, weights: Sequence[np.ndarray]) -> Constant:
    return Constant(name, TensorType(as_indices(record["shape"]), record["dtype"]), partial(_fetch, record, weights))


def _fetch(record: ConstantRecord, weights: Sequence[np.ndarray]) -> np.ndarray:
    segment, offset = record["place"]

    def view(shape: Sequence[int], dtype: str) -> np.ndarray:
        return np.frombuffer(weights[segment], dt.to_numpy(dtype), math.prod(shape), offset).reshape(shape)

    if "unpack" not in record:
        return view(record["shape"], record["dtype"])
    unpack = _unpacker(record["unpack"])
    packed, original = unpack.lowered.buffers
    array = np.empty(_shape(original), dt.to_numpy(original.dtype))
    unpack(view(_shape(packed), packed.dtype), array)
    return array.reshape(record["shape"])


@lru_cache(maxsize=64)
def _unpacker(script: str) -> Function:
    return build(parse_script(script))


def _describe(constant: Constant, place: Place) -> ConstantRecord:
    return ConstantRecord(shape=_shape(constant), dtype=constant.dtype, place=place)


def _shape(tensor: Buffer | Value) -> list[int]:
    return [static(size) or 0 for size in tensor.shape]
