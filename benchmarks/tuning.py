"""Measure the tuner, and print the results as Markdown tables. Run it on a machine that is doing nothing else."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import models
import numpy as np
from racing import relative_error

import treadle as td
from treadle import te, tune


def stencil_chain(size=512):
    """Three five-point averages, one of the other."""
    image = stage = te.placeholder((size + 6, size + 6), name="image")

    def average(x, n):
        return te.compute(
            (n, n), lambda i, j: (x[i, j + 1] + x[i + 1, j] + x[i + 1, j + 1] + x[i + 1, j + 2] + x[i + 2, j + 1]) * 0.2
        )

    for margin in (4, 2, 0):
        stage = average(stage, size + margin)
    return [image, stage]


def large_stencil_chain():
    """Its input and its result do not fit in the caches."""
    return stencil_chain(2048)


def three_operands(size=96):
    """einsum("ikl,kj,lj->ij")."""
    x, b, c = te.placeholder((size,) * 3), te.placeholder((size, size)), te.placeholder((size, size))
    k, m = te.reduce_axis((0, size)), te.reduce_axis((0, size))
    return [x, b, c, te.compute((size, size), lambda i, j: te.sum(x[i, k, m] * b[k, j] * c[m, j], axis=[k, m]))]


def pairwise_distances(count=1000, depth=128):
    x, y, k = te.placeholder((count, depth)), te.placeholder((count, depth)), te.reduce_axis((0, depth))
    sums = te.compute((count, count), lambda i, j: te.sum((x[i, k] - y[j, k]) * (x[i, k] - y[j, k]), axis=k))
    return [x, y, te.compute((count, count), lambda i, j: te.sqrt(sums[i, j]))]


KERNELS = {each.__name__: each for each in (stencil_chain, large_stencil_chain, three_operands, pairwise_distances)}


def throughput(options):
    """Distinct candidates built, checked and timed in each second, start-up included."""
    print_header("model", "tasks", "seconds", "timed", "failed", "per second")
    for name in options.names or ["resnet50"]:
        tasks, start = tune.extract_tasks(**load(name, options)[0]), time.monotonic()
        database = tune.tune_tasks(tasks, seconds=options.seconds or 60, seed=0)
        seconds = time.monotonic() - start
        failed = sum(record.status == "failed" for task in tasks for record in database.records(task))
        timed = len(database) - failed
        print_row(name, len(tasks), f"{seconds:.1f}", timed, failed, f"{timed / seconds:.1f}")


def gain(options):
    """Whole models before and after tuning, run by turns."""
    print_header("model", "seconds", "trials", "default ms", "tuned ms", "speedup", "as the tuner saw it", "error")
    for name in options.names or models.NAMES:
        (arguments, feeds), reports = load(name, options), []
        path = options.databases and options.databases / f"{Path(name).stem}.db"
        tasks = tune.extract_tasks(**arguments)
        database = tune.tune_tasks(tasks, path, options.seconds or 300, seed=0, progress=reports.append)
        source = arguments.pop("source")
        default, tuned = (td.compile(source, **arguments, database=each) for each in (None, database))
        before, after = by_turns(
            lambda model=default, feeds=feeds: model.run(feeds), lambda model=tuned, feeds=feeds: model.run(feeds)
        )
        error = relative_error(list(tuned.run(feeds).values()), list(default.run(feeds).values()))
        times, last = (f"{1e3 * statistics.median(each):.2f}" for each in (before, after)), reports[-1]
        print_row(
            name,
            f"{last.elapsed:.0f}",
            last.trials,
            *times,
            speedup(before, after),
            f"{last.speedup:.2f}",
            f"{error:.1e}",
        )


def kernels(options):
    """Kernels that no library schedule was written for, against their naive loops."""
    print_header("kernel", "trials", "naive ms", "default ms", "tuned ms", "to naive", "to default", "error")
    for name in options.names or KERNELS:
        task = tune.Task(KERNELS[name](), options.target, threads=options.threads)
        database = tune.tune_tasks([task], seconds=options.seconds or 60, seed=0, progress=False)
        runs = [
            runner(task, trace) for trace in (td.Trace(), database.records(task)[0].trace, database.best(task).trace)
        ]
        naive, default, tuned = by_turns(*runs)
        times = (f"{1e3 * statistics.median(each):.3f}" for each in (naive, default, tuned))
        error = relative_error([runs[2]()], [runs[0]()])
        print_row(name, len(database), *times, speedup(naive, tuned), speedup(default, tuned), f"{error:.1e}")


def strategies(options):
    """The cost model against random search at equal trials. The winners are timed again, by turns."""
    print_header("kernel", "trials", "random ms", "cost model ms", "speedup", "seeds won")
    for name in options.names or KERNELS:
        task, times = tune.Task(KERNELS[name](), options.target, threads=options.threads), []
        for seed in range(options.seeds):
            settings = {"max_trials_global": options.trials, "seed": seed, "progress": False}
            found = [
                tune.tune_tasks([task], strategy=each, **settings).best(task) for each in ("random", "evolutionary")
            ]
            times.append([statistics.median(each) for each in by_turns(*(runner(task, best.trace) for best in found))])
        at_random, guided = (statistics.geometric_mean(each) for each in zip(*times))
        won = f"{sum(second < first for first, second in times)} of {options.seeds}"
        print_row(
            name,
            options.trials,
            f"{1e3 * at_random:.3f}",
            f"{1e3 * guided:.3f}",
            f"{at_random / guided:.2f}",
            won,
        )


def load(name, options):
    path = models.fetch(name, options.models) if name in models.NAMES else Path(name)
    feeds = dict(np.load(path.with_suffix(".npz")))
    shapes = {key: array.shape for key, array in feeds.items()}
    return {"source": path, "target": options.target, "shapes": shapes, "threads": options.threads}, feeds


def runner(task, trace):
    """A function that runs the task with this schedule, on the same inputs as every other, and gives its result."""
    sch, random = td.Schedule(task.func), np.random.default_rng(0)
    trace.apply_to_schedule(sch)
    function = td.build(sch.mod, task.target, threads=task.threads)
    arrays = [random.uniform(-1, 1, list(map(int, buffer.shape))).astype(np.float32) for buffer in task.func.buffers]
    return lambda: function(*arrays) or arrays[-1]


def by_turns(*functions, turns=15, seconds=0.05):
    """For each function, the median time of a call in each of its turns."""
    times = [[] for _ in functions]
    for _ in range(turns):
        for function, own in zip(functions, times):
            calls, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or not calls:
                function()
                calls.append(time.perf_counter() - start)
            own.append(statistics.median(calls))
    return times


def speedup(before, after):
    return f"{statistics.median(a / b for a, b in zip(before, after)):.2f}"


def print_header(*titles):
    print_row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|", flush=True)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def kernel_name(text):
    if text not in KERNELS:
        raise argparse.ArgumentTypeError(f"there is no kernel {text!r}; the kernels are {', '.join(KERNELS)}")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for action in (throughput, gain, kernels, strategies):
        command = commands.add_parser(action.__name__, help=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument("--threads", type=int, default=2)
        command.add_argument("--target", default="cpu")
        if action is strategies:
            command.add_argument("--trials", type=int, default=64)
            command.add_argument("--seeds", type=int, default=3)
        else:
            command.add_argument("--seconds", type=float, help="for each search (default: 300 for gain, else 60)")
        if action in (throughput, gain):
            command.add_argument(
                "names", nargs="*", metavar="MODEL", help="a name, or an ONNX file with an .npz beside it"
            )
            command.add_argument("--models", type=Path, default=models.FOLDER, metavar="DIR")
        else:
            command.add_argument("names", nargs="*", metavar="KERNEL", type=kernel_name, help=", ".join(KERNELS))
        if action is gain:
            command.add_argument("--databases", type=Path, metavar="DIR", help="a folder to keep the records in")
    options = parser.parse_args()
    options.action(options)


if __name__ == "__main__":
    sys.exit(main())
