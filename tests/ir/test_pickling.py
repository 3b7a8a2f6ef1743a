"""Functions and modules go to other processes, and through `copy`."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.schedule_programs import PROGRAMS, program

import treadle as td
from treadle.script import I, R

WEIGHTS = np.arange(24, dtype="float32").reshape(4, 6)


@I.ir_module
class Layer:
    @R.function
    def main(x: R.Tensor(("n", 4), "float32")):
        y = R.nn.relu(R.matmul(x, R.const(WEIGHTS)))
        if R.max(y) > 0:
            y = y * 2
        return y


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kernel_comes_back_equal(name):
    func = program(*PROGRAMS[name])
    again = pickle.loads(pickle.dumps(func))
    assert again is not func and td.structural_equal(again, func) and again.script() == func.script()


def test_a_module_runs_in_another_process():
    code = (
        "import pickle, sys; mods, x = pickle.load(sys.stdin.buffer); import treadle as td;"
        "print([td.interpret(mod, x).tolist() for mod in mods])"
    )
    x = np.ones((2, 4), "float32")
    sent = pickle.dumps(((Layer, td.get_pipeline()(Layer)), x))
    done = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True)
    assert done.stdout.decode().strip() == str([(x @ WEIGHTS * 2).tolist()] * 2)


def test_a_deep_copy_of_a_schedule_is_independent():
    assert copy.deepcopy({"mod": Layer})["mod"] is Layer
    sch = td.Schedule(program("A[4] B[4]", "", "block B(i: 4) S: B[vi] = A[vi]"))
    (loop,) = sch.get_loops("B")
    other = copy.deepcopy(sch)
    other.unroll(loop)
    assert "unroll" in other.mod.script() and "unroll" not in sch.mod.script()
