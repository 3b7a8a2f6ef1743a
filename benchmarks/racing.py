"""Engines that take turns, each in a process of its own."""

import os
import signal
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np


class EngineFailed(Exception):
    pass


class Engine:
    """A process that has loaded a model and answered once. It is stopped except during its turns."""

    def __init__(self, name: str, command: list, scratch: Path, cleanup: ExitStack, **variables: str) -> None:
        """The `command` also gets the path for its outputs, and these environment variables."""
        self.name, self.turns, self.resident_bytes = name, [], 0
        self._outputs = scratch / f"{name}.npz"
        command = [*command, self._outputs]
        environment = os.environ | {"TREADLE_CACHE_DIR": str(scratch / "cache"), **variables}
        start = time.perf_counter()
        self._process = cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        )
        cleanup.callback(self._process.kill)
        self._reply()
        self.first_answer = time.perf_counter() - start
        self.seconds_for(0)

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.turns)

    def outputs(self) -> list[np.ndarray]:
        with np.load(self._outputs) as arrays:
            return [array.astype(np.float64) for array in arrays.values()]

    def take_turn(self, seconds: float) -> None:
        self.turns.append(self.seconds_for(seconds))

    def load(self, case: int) -> float:
        """Has an engine that serves many cases start on one. Returns the seconds to its first answer."""
        self.turns.clear()
        return self._ask(f"case {case}")

    def share_of_peak(self) -> float:
        """The arithmetic that Treadle's kernels do in its best turn, over the most that the cores can do."""
        return self._ask("roof") / min(self.turns)

    def _ask(self, request: object) -> float:
        self._process.send_signal(signal.SIGCONT)
        print(request, file=self._process.stdin, flush=True)
        reply = float(self._reply())
        self._process.send_signal(signal.SIGSTOP)
        return reply

    def seconds_for(self, amount: float) -> float:
        """The time of one piece of work, in a turn of that many seconds or tokens."""
        median = self._ask(amount)
        pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
        self.resident_bytes = max(self.resident_bytes, pages * os.sysconf("SC_PAGE_SIZE"))
        return median

    def _reply(self) -> str:
        if line := self._process.stdout.readline():
            return line
        raise EngineFailed(f"{self.name} ended with status {self._process.wait()}")


def relative_error(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference over the largest magnitude, for the output where that is worst. NaN if any is NaN."""
    if [array.shape for array in found] != [array.shape for array in expected]:
        return np.inf
    return np.max([np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in zip(found, expected)])


def describe_processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = facts.get("flags", "").split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    return f"{facts.get('model name', 'Unknown CPU')} ({vectors})"
