"""Threads for the native compilers, which release the GIL."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any


class Background(Executor):
    """Leaving its `with` block waits for the jobs, or after an exception such as Ctrl-C only for those that have begun.

    Python refuses to use a pool once the main thread has ended, though a server's other threads may live on, and the
    system may refuse a thread. A job then runs at once, as it does with no `threads`.
    """

    def __init__(self, threads: int) -> None:
        self._pool: Executor | None = None
        with suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor  # which can raise that too

            self._pool = ThreadPoolExecutor(threads, "treadle-compiler") if threads else None

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        if self._pool:
            try:
                return self._pool.submit(job, *args, **kwargs)
            except RuntimeError:
                self._pool.shutdown()
                self._pool = None
        future: Future = Future()
        future.set_result(job(*args, **kwargs))
        return future

    def __exit__(self, exception: Any, *_: Any) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=exception is not None)
