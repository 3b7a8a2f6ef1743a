"""Calling a model again and again, with what each call leaves for the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from treadle import dtype as dt
from treadle.driver.manifest import StateRecord
from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.driver.model import Model


class Session:
    """One run of calls, for one thread at a time. It takes and returns what the source's module does.

    `buffers` are its own arrays by name, which may be read, changed or replaced between calls.
    """

    def __init__(self, model: Model, record: StateRecord) -> None:
        self._model, self._updated = model, record["updated"]
        self.inputs = tuple(each for each in model.inputs if each.name not in record["buffers"])
        self.outputs = model.outputs[: record["results"]]
        self.buffers: dict[str, Any] = {}
        for each in (each for each in model.inputs if each.name in record["buffers"]):
            array = self.buffers[each.name] = np.zeros(cast(tuple[int, ...], each.shape), dt.to_numpy(each.dtype))
            if place := record["buffers"][each.name]:
                segment, offset = place
                array.flat[:] = np.frombuffer(model._artifact.weights[segment], array.dtype, array.size, offset)

    def __call__(self, *inputs: Any) -> Any:
        """Takes the inputs in order, and returns the one result or a tuple. Inputs that are state change in place."""
        names = [each.name for each in self.inputs]
        if len(inputs) != len(names):
            raise InputError(f"the session takes {len(names)} inputs, {names}, not {len(inputs)}")
        feeds = dict(zip(names, inputs)) | self.buffers
        outputs = self._model.run(feeds, {output: feeds[source] for output, source in self._updated.items()})
        results = tuple(outputs[each.name] for each in self.outputs)
        return results[0] if len(results) == 1 else results
