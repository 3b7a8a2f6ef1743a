"""Runs a fuzzer for as long as you like: `PYTHONPATH=tests python -m fuzz graphs 0 5000`.

Seeds run in a child process with limits on time and memory, so that a crash or a hang is reported like any other fault.
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from importlib import import_module

import fuzz

_MOST_CPU_SECONDS, _MOST_BYTES = 20, 6 << 30


def work(fuzzer, seeds, pipe):
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    gc.set_threshold(100_000)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        try:
            pipe.send((list(fuzzer.check(seed)), None))
        except Exception as error:
            pipe.send((["FAULT"], "".join(traceback.format_exception(error, limit=-3, chain=False))))


def outcomes(fuzzer, seeds):
    """For each seed: the seed, what became of its inputs, and the report of a fault if there was one."""
    context = multiprocessing.get_context("fork")
    while seeds:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(fuzzer, seeds, writer), daemon=True)
        child.start()
        writer.close()
        while seeds:
            seed, seeds = seeds[0], seeds[1:]
            try:
                yield seed, *reader.recv()
            except EOFError:
                child.join()
                yield seed, ["FAULT"], "too slow" if child.exitcode == -signal.SIGPROF else f"exit {child.exitcode}"
                break
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    modules = {each.name: import_module(f"fuzz.{each.name}") for each in pkgutil.iter_modules(fuzz.__path__)}
    parser.add_argument("fuzzer", choices=[name for name, module in modules.items() if hasattr(module, "check")])
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--reduce", action="store_true", help="print the smallest part of a graph that still fails")
    options, counts = parser.parse_args(), Counter()
    fuzzer = modules[options.fuzzer]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TREADLE_CACHE_DIR": folder, "TREADLE_CACHE_SIZE": "0"}
        for seed, outcome, fault in outcomes(fuzzer, range(options.first, options.last + 1)):
            counts.update(outcome)
            if fault:
                print(f"seed {seed}: {fault}", flush=True)
                if options.reduce and hasattr(fuzzer, "reduce"):
                    print(fuzzer.reduce(seed), flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:7} {outcome}")
    return "FAULT" in counts


if __name__ == "__main__":
    sys.exit(main())
