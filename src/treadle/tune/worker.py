"""A worker process: it takes jobs from the tuner that started it, and ends when that does."""

import gc
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from treadle.platform import linux


def serve(descriptor: int) -> None:
    """Answers each job with any number of time limits, as floats, and then with its result."""
    threading.Thread(target=_end_with_the_tuner, daemon=True).start()
    linux.disable_core_dumps()  # candidates are allowed to crash
    from treadle.driver.garbage import collecting_seldom
    from treadle.tune.workers import Failure

    gc.freeze()
    with collecting_seldom(), suppress(EOFError, OSError), Connection(descriptor) as connection:
        while True:
            job = connection.recv()
            try:
                result = job.run(lambda seconds: connection.send(float(seconds)))
            except Exception as error:  # whatever a candidate does costs only its trial
                result = Failure(f"{type(error).__name__}: {error}")
            connection.send(result)


def _end_with_the_tuner() -> None:
    """Standard input closes however the tuner dies, and this thread runs even while a candidate hangs."""
    while os.read(0, 1):
        pass
    os._exit(0)
