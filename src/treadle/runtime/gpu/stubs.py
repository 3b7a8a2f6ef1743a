"""What a host function's calls of its kernels' stubs mean: from the rows that are recorded to a device's launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from treadle.runtime.gpu.code import Code
from treadle.runtime.gpu.device import Launches, parameter_types

_AXES = 6
_HEAD = 2
"""A row begins with its stub's place in `Stubs.addresses`, and the number of the host's call that it is made in."""


class Stubs:
    """Those of a program's `codes`, and its readers. `address` finds a symbol of the host's code."""

    def __init__(self, codes: Sequence[Code], address: Callable[[str], int]) -> None:
        records = [record for code in codes for record in code.kernels]
        entries = [(address(each["stub"]), _AXES + len(each["types"]), number) for number, each in enumerate(records)]
        entries += [(address(code.reader), 0, -1) for code in codes if code.reader]
        self.addresses, self.lengths, self._numbers = np.array(sorted(entries), np.int64).reshape(-1, 3).T.copy()
        self.messages = [message for record in records for message in record["messages"]]
        self._first_messages = np.array([0, *accumulate(len(record["messages"]) for record in records)])
        self._reads = codes[0].reads
        self._is_float32 = parameter_types(records) == "float32"
        self.row_words = _HEAD + _AXES + self._is_float32.shape[1]

    def step(self, call_index: int | np.ndarray) -> Any:
        """The model's step, or -1, for one of the host's calls or an array of them. Its other calls are reads."""
        return call_index - np.searchsorted(self._reads, call_index, "right")

    def launches(self, rows: np.ndarray, error_slot: int) -> Launches:
        """Without those that have no threads. The host passes every integer in 64 bits, and every float as a double."""
        rows = rows[(rows[:, _HEAD : _HEAD + _AXES] > 0).all(1)]
        numbers, args = self._numbers[rows[:, 0]], rows[:, _HEAD + _AXES :].copy()
        floats = self._is_float32[numbers]
        with np.errstate(over="ignore"):
            args[floats] = args[floats].view(np.float64).astype(np.float32).view(np.uint32)
        each, ends = np.arange(len(rows)), self.lengths[rows[:, 0]] - _AXES
        args[each, ends] = error_slot
        args[each, ends + 1] = (self.step(rows[:, 1]) + 1) * len(self.messages) + self._first_messages[numbers]
        return Launches(numbers, rows[:, _HEAD : _HEAD + 3], rows[:, _HEAD + 3 : _HEAD + _AXES], args)

    def failed_check(self, number: int) -> tuple[int, str]:
        """The step and the message, for the number that a kernel has left in the error slot."""
        step, message = divmod(number, len(self.messages))
        return step - 1, self.messages[message]
