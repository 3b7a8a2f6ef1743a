"""The layers that have weights. Each checks its weights' shapes, and leaves them unread until they are packed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import numpy as np

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.ir.expr import as_indices
from treadle.ir.graph import Constant, TensorType, Value
from treadle.llm.checkpoint import Checkpoint, Weight
from treadle.ops.blocks.conversions import ROUNDED_TOGETHER
from treadle.ops.blocks.formats import format_named

_FORMATS = {"int4": "q4_0", "int8": "q8_0"}
_EMBEDDING = "token_embd.weight"


class Layers:
    def __init__(self, graph: Emitter, checkpoint: Checkpoint, quantize: str | None) -> None:
        self._graph, self._config, self._weights = graph, checkpoint.config, checkpoint.weights
        self._format, self._used = _FORMATS[quantize] if quantize else None, set[str]()

    def embed(self, tokens: Value) -> Value:
        self._graph.builder.sources = (_EMBEDDING,)
        return self._graph.emit("take", self._embedding[0], tokens, axis=0, wraps=False)

    def unembed(self, x: Value) -> Value:
        """By the embedding, unless the model has a matrix of its own for this."""
        self._graph.builder.sources = ("output",)
        is_tied = "output.weight" not in self._weights
        return self._multiply(x, *(self._embedding if is_tied else self._vocabulary_matrix("output.weight")))

    def norm(self, x: Value, name: str) -> Value:
        self._graph.builder.sources = (name,)
        weight = self._vector(f"{name}.weight", int(x.shape[-1]))  # type: ignore[call-overload]
        return self._graph.emit("nn.rms_norm", x, weight, axes=[-1], epsilon=self._config.epsilon)

    def project(self, x: Value, widths: Mapping[str, int]) -> list[Value]:
        """Linear layers of one input, by name, with any biases. Neighbours of one format are one matmul."""
        graph, depth, results = self._graph, int(x.shape[-1]), []  # type: ignore[call-overload]
        weights = {name: self._weight(f"{name}.weight", width, depth) for name, width in widths.items()}
        for _, group in groupby(widths, lambda name: (weights[name].format, f"{name}.bias" in self._weights)):
            graph.builder.sources = names = tuple(group)
            y = self._multiply(x, *self._matrix(names[0], [weights[name] for name in names], self._format))
            if f"{names[0]}.bias" in self._weights:
                y = graph.emit("add", y, graph.concat([self._vector(f"{n}.bias", widths[n]) for n in names], 0))
            ends = list(accumulate((widths[name] for name in names), initial=0))
            results += [y] if len(names) == 1 else [graph.cut(y, 1, *span) for span in pairwise(ends)]
        return results

    def require_all_used(self) -> None:
        if strangers := sorted(self._weights.keys() - self._used):
            architecture = self._config.architecture
            raise UnsupportedError(f"the model has a tensor {strangers[0]!r:.80}, which is no part of a {architecture}")

    @cached_property
    def _embedding(self) -> tuple[Value, bool]:
        return self._vocabulary_matrix(_EMBEDDING)

    def _vocabulary_matrix(self, name: str) -> tuple[Value, bool]:
        """With fewer than 8 bits, it would cost more accuracy than any other."""
        weight = self._weight(name, self._config.vocabulary, self._config.width)
        return self._matrix(name, [weight], self._format and _FORMATS["int8"])

    def _multiply(self, x: Value, matrix: Value, is_quantised: bool) -> Value:
        rounded = self._graph.emit("round_blocks", x) if is_quantised else x
        return self._graph.emit("matmul", rounded, self._graph.emit("permute_dims", matrix, axes=[1, 0]))

    def _matrix(self, name: str, parts: Sequence[Weight], wanted: str | None) -> tuple[Value, bool]:
        """The parts' rows as float32, and whether they are stored in blocks. Floats are quantised as `wanted`."""
        format, rows, columns = parts[0].format, sum(part.shape[0] for part in parts), parts[0].shape[1]

        def stacked() -> np.ndarray:
            return parts[0].fetch() if len(parts) == 1 else np.concatenate([part.fetch() for part in parts])

        if format in dt.FLOATS:
            data = self._graph.cast(Constant(name, TensorType(as_indices((rows, columns)), format), stacked), "float32")
            if wanted is None or columns % ROUNDED_TOGETHER:
                return data, False
            data, format = self._graph.emit("quantize_blocks", data, format=wanted), wanted
        else:
            size = columns // format_named(format).values * format_named(format).size
            data = Constant(name, TensorType(as_indices((rows, size)), "uint8"), stacked)
        return self._graph.emit("dequantize_blocks", data, format=format), True

    def _vector(self, name: str, size: int) -> Value:
        weight = self._weight(name, size)
        if weight.format not in dt.FLOATS:
            raise UnsupportedError(f"the model's {name} is {weight.format}, but a vector must be of floats")
        return Constant.of(weight.fetch().astype("float32"), name)

    def _weight(self, name: str, *shape: int) -> Weight:
        if name not in self._weights:
            raise ModelError(f"the model lacks the tensor {name}, which a {self._config.architecture} has")
        if (found := self._weights[name].shape) != shape:
            raise ModelError(f"the model's {name} has shape {list(found)}, but its settings say {list(shape)}")
        self._used.add(name)
        return self._weights[name]
