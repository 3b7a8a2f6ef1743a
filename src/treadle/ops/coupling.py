"""The probabilities of classes from those of their pairs: the second method of Wu, Lin and Weng (2004)."""

from treadle.arith.analyzer import equal
from treadle.errors import ScriptError
from treadle.ir.expr import TRUE, ZERO, Const, maximum, select
from treadle.ir.graph import OpKind
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

_MOST_SWEEPS, _TOLERANCE = 100, 0.005
"""LIBSVM's. It stops well short of the optimum, so only the same rule gives the same probabilities."""


@operator("pairwise_coupling", OpKind.OPAQUE)
def pairwise_coupling(wins: Tensor, name: str = "T_coupling") -> Tensor:
    """`wins[row, i, j]` is the probability of class i if it is i or j, and 0 where those are the same.

    The result p of each row sums to 1 and minimises p Q p, the sum of (wins[j, i] p[i] - wins[i, j] p[j]) squared.
    """
    require_dtype("pairwise_coupling", ["float32", "float64"], wins)
    if wins.ndim != 3 or not equal(wins.shape[1], wins.shape[2]):
        raise ScriptError(f"pairwise_coupling takes [rows, classes, classes], not {list(wins.shape)}")
    code, classes, zero = Loops(name, wins.shape[:1]), wins.shape[1], Const(0, "float64")
    result, (row,), count = code.result(wins.shape[:2], wins.dtype), code.row, classes.astype("float64")
    q = code.scratch("q", [classes, classes], "float64")
    p, qp = (code.scratch(each, [classes], "float64") for each in ("p", "qp"))
    with code.range("i", classes) as i:
        code.store(p[i], 1 / count)
        squares = code.local("squares", zero)
        with code.range("j", classes) as j:
            loss = code.let("loss", wins[row, j, i].astype("float64"))
            code.store(squares, squares + loss * loss)
            code.store(q[i, j], -loss * wins[row, i, j].astype("float64"))
        code.store(q[i, i], squares)
    sweeps, is_far = code.local("sweeps", ZERO), code.local("is_far", TRUE)
    with code.repeat(is_far & (sweeps < _MOST_SWEEPS)):
        pqp, error = code.local("pqp", zero), code.local("error", zero)
        with code.range("i", classes) as i:
            code.store(qp[i], 0)
            with code.range("j", classes) as j:
                code.store(qp[i], qp[i] + q[i, j] * p[j])
            code.store(pqp, pqp + p[i] * qp[i])
        with code.range("i", classes) as i:
            code.store(error, maximum(error, abs(qp[i] - pqp)))
        code.store(is_far, ~(error < _TOLERANCE / count))
        with code.when(is_far), code.range("i", classes) as i:
            step = code.let("step", (pqp - qp[i]) / q[i, i])
            scale = code.let("scale", 1 / (1 + step))
            code.store(pqp, (pqp + step * (step * q[i, i] + 2 * qp[i])) * scale * scale)
            with code.range("j", classes) as j:
                code.store(qp[j], (qp[j] + step * q[i, j]) * scale)
                code.store(p[j], (p[j] + select(i == j, step, zero)) * scale)
        code.store(sweeps, sweeps + 1)
    with code.range("i", classes) as i:
        code.store(result[row, i], p[i])
    return code.finish()[0]
