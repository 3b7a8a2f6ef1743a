"""Threads, other processes, exit and Ctrl-C. `benchmarks/soak.py` has what is long, or is timed."""

import gc
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support.programs import run
from support.small_models import agrees, perceptron
from support.systems import on_linux, on_posix

import treadle as td
from treadle.ir.expr import Const

WIDTH, ROWS = 128, 200
PROTO, REFERENCE = perceptron(width=WIDTH, layers=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "m.treadle"
    model = td.compile(PROTO)
    assert agrees(model, REFERENCE, ROWS, WIDTH) and "T.parallel" in model.kernels[0].scheduled.script()
    model.save(path)
    return path


@pytest.fixture
def hasty_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(work, threads=8):
    start = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda index: (start.wait(), work(index))[1], range(threads)))


@pytest.mark.parametrize("several", [False, True], ids=["one model", "several"])
def test_eight_threads_call_at_once_and_some_calls_are_wrong(saved, several, hasty_threads):
    models = [(td.load(saved, threads=3), REFERENCE)]
    for seed in range(1, 3 * several):
        proto, reference = perceptron(width=WIDTH, layers=seed, seed=seed)
        models.append((td.compile(proto, threads=seed), reference))

    def work(index):
        for step in range(30):
            model, reference = models[(index + step) % len(models)]
            assert agrees(model, reference, rows=1 + index * 30 + step, width=WIDTH)
            with pytest.raises(td.InputError):
                model(np.zeros((1, 3), np.float32))

    together(work)


def test_threads_compile_at_once(hasty_threads):
    cases = [perceptron(rows=8, width=21, layers=1, seed=100 + index // 2) for index in range(4)]
    assert all(together(lambda index: agrees(td.compile(cases[index][0]), cases[index][1], width=21), 4))


def test_no_python_runs_when_an_expression_dies():
    """If it did, a Ctrl-C that arrived then would be dropped."""
    gc.collect()
    calls, node = [], Const(987654321)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del node
    sys.setprofile(None)
    assert not calls


def test_threads_that_build_the_same_expression_get_one_object(hasty_threads):
    first, *others = together(lambda _: [Const(10**9 + number) for number in range(5000)], 4)
    assert all(a is b for other in others for a, b in zip(first, other))


def test_the_first_calls_share_one_pool_which_then_uses_no_cpu(saved):
    program = """
        import psutil
        threads = psutil.Process().num_threads
        model, x, before = td.load(sys.argv[1], threads=4), np.ones((200, 128), "f"), threads()
        start, end = threading.Barrier(8), threading.Barrier(9)
        def work():
            start.wait()
            for _ in range(20): model(x)
            end.wait(); end.wait()
        threading.setprofile(lambda frame, *_: frame.f_code.co_name == "keep_forever" and time.sleep(0.02))
        for _ in range(8): threading.Thread(target=work).start()
        end.wait()
        print(threads() - before - 8)
        end.wait()
        time.sleep(0.3)
        used = time.process_time()
        time.sleep(0.3)
        print(time.process_time() - used < 0.003)
    """
    assert run(program, saved, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}).split() == ["3", "True"]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_model_goes_to_workers(saved, method):
    program = """
        import multiprocessing
        from operator import call
        model, x = td.load(sys.argv[1], threads=2), np.random.default_rng(0).standard_normal((200, 128), "f")
        expected = model(x)
        with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
            assert all(np.array_equal(y, expected) for y in pool.starmap(call, [(model, x)] * 4))
            try:
                pool.apply(call, (model, x.T))
            except td.InputError:
                print("refused")
        assert np.array_equal(model(x), expected)
    """
    assert run(program, saved, method) == "refused\n"


@on_posix
def test_a_fork_while_other_threads_call_and_compile(saved):
    program = """
        import warnings
        from support.small_models import agrees, perceptron
        warnings.simplefilter("ignore", DeprecationWarning)
        model, x = td.load(sys.argv[1], threads=3), np.ones((200, 128), "f")
        proto, reference = perceptron(rows=8, width=9, layers=1)
        expected, _ = model(x), td.compile(proto)

        def fork():
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(not (np.array_equal(model(x), expected) and agrees(td.compile(proto), reference, width=9)))
            assert os.waitpid(child, 0)[1] == 0

        def fork_within(is_place, action):
            arrived, forked = threading.Event(), threading.Event()
            def pause(frame, event, _):
                if event == "call" and not arrived.is_set() and is_place(frame):
                    arrived.set()
                    forked.wait(0.2)
            threading.setprofile(pause)
            (thread := threading.Thread(target=action)).start()
            assert arrived.wait(100)
            threading.setprofile(None)
            fork()
            forked.set()
            thread.join()

        def called_by(name, file):
            return lambda frame: frame.f_back.f_code.co_name == name and file in frame.f_back.f_code.co_filename

        import llvmlite.binding.ffi as llvm
        def in_llvm(): pass
        llvm.register_lock_callback(in_llvm, lambda: None)
        threading.Thread(target=lambda first=model: [first(x) for _ in range(300)]).start()
        fork_within(lambda frame: frame.f_code is in_llvm.__code__, lambda: td.compile(proto))
        in_property = called_by("__get__", "functools")
        fork_within(lambda frame: frame.f_back and in_property(frame), lambda: td.compile(proto))
        model = td.load(sys.argv[1], threads=3)
        fork_within(lambda frame: frame.f_code.co_name == "link", lambda: model(x))
    """
    run(program, saved, env=os.environ | {"TREADLE_CACHE_SIZE": "0"})


def test_exit_with_calls_in_flight(saved):
    program = """
        def forever(model, x):
            while True:
                calling.set()
                model(x)
        for rows in (200, 100_000):
            calling, x = threading.Event(), np.ones((rows, 128), "f")
            threading.Thread(target=forever, args=(td.load(sys.argv[1], threads=3), x), daemon=True).start()
            calling.wait()
        time.sleep(0.05)
    """
    run(program, saved)


def test_exit_with_a_compile_in_flight():
    program = """
        from support.small_models import perceptron
        import llvmlite.binding as llvm
        emit, emitting = llvm.TargetMachine.emit_object, threading.Event()
        llvm.TargetMachine.emit_object = lambda *args: emitting.set() or emit(*args)
        threading.Thread(target=td.compile, args=perceptron(width=301)[:1], daemon=True).start()
        emitting.wait()
    """
    run(program)


def test_a_thread_compiles_after_the_main_one_has_ended():
    program = """
        from support.small_models import agrees, perceptron
        def serve():
            threading.main_thread().join()
            proto, reference = perceptron(rows=8, width=11, layers=1)
            print(agrees(td.compile(proto), reference, width=11))
        threading.Thread(target=serve).start()
    """
    assert run(program) == "True\n"


def footprint():
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), maps.count(" r-xp 00000000 00:00 ")


@on_linux
def test_calls_and_discarded_models_leave_nothing_behind(saved):
    """Threads, open files, mapped code, and Python's own blocks."""

    def use(number):
        td.compile(perceptron(rows=2, width=3, layers=1, seed=number)[0], threads=2)(np.ones((2, 3), np.float32))
        td.load(saved, threads=2)(np.ones((ROWS, WIDTH), np.float32))

    model, x = td.load(saved, threads=2), np.ones((2, WIDTH), np.float32)
    model(x), use(0)
    before = footprint()
    for number in range(1, 6):
        use(number)
    assert footprint() == before
    blocks = sys.getallocatedblocks()
    for _ in range(5000):
        model(x)
    assert sys.getallocatedblocks() - blocks < 500


def test_dead_expressions_are_forgotten():
    gc.collect()
    blocks = sys.getallocatedblocks()
    for number in range(made := 2 * blocks // 5):
        Const(10**12 + number)
    assert sys.getallocatedblocks() - blocks < made, "each would keep three"


@on_linux
def test_more_threads_than_cores_cost_little(saved):
    """By CPU time, which other work on the machine does not change."""
    program = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert td.load(sys.argv[1]).threads == 1
        x = np.ones((2000, 128), "f")
        for threads in (1, 8):
            model = td.load(sys.argv[1], threads=threads)
            model(x)
            start = time.process_time()
            for _ in range(100): model(x)
            print(time.process_time() - start)
    """
    alone, crowded = map(float, run(program, saved).split())
    assert crowded < 2.5 * alone


def test_ctrl_c_anywhere_in_a_compile_ends_it_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    proto, reference = perceptron(rows=2, width=3, layers=1)

    def compile_until(last):
        calls = count()

        def interrupt(frame, event, _):
            # Python itself drops an exception in a finalizer, and a generator that is closed takes no signals.
            names = {each.f_code.co_name for each in _callers(frame)} if next(calls) >= last else {"__del__"}
            if event == "call" and "__del__" not in names and not frame.f_code.co_flags & 0x20:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            td.compile(proto)
        finally:
            sys.settrace(None)
        return next(calls)

    for _ in range(2):
        total = compile_until(10**9)
        for entry in tmp_path.iterdir():
            entry.unlink()
    threads = threading.active_count()
    for last in range(0, total * 9 // 10, total // 23):
        with pytest.raises(KeyboardInterrupt):
            compile_until(last)
        assert not list(tmp_path.iterdir()) and threading.active_count() == threads
    gc.collect()
    assert agrees(td.compile(proto), reference, rows=2, width=3)


def _callers(frame):
    while frame:
        yield frame
        frame = frame.f_back
