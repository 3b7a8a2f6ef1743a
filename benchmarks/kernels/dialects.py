"""How each engine reads a pipeline."""

import itertools
from dataclasses import dataclass


class TensorExpressions:
    def __init__(self):
        from treadle import te

        self.te, self.sqrt, self.minimum, self.maximum = te, te.sqrt, te.min, te.max

    def stage(self, shape, formula):
        return self.te.compute(shape, lambda *index: formula(*index), "stage")

    def edge(self, image, n):
        te, (height, width) = self.te, image.shape
        shape = height + 2 * n, width + 2 * n
        return self.stage(
            shape, lambda y, x: image[te.max(te.min(y - n, height - 1), 0), te.max(te.min(x - n, width - 1), 0)]
        )

    def total(self, sizes, term):
        axes = [self.te.reduce_axis((0, size), "k") for size in sizes]
        return self.te.sum(term(*axes), axes)


class Halide:
    """Its first dimension is the innermost, so indices are reversed."""

    class Stage:
        def __init__(self, func, shape):
            self.func, self.shape = func, shape

        def __getitem__(self, index):
            return self.func[index[::-1]] if isinstance(index, tuple) else self.func[index]

    def __init__(self):
        import halide

        self.hl, self.sqrt, self.minimum, self.maximum = halide, halide.sqrt, halide.min, halide.max
        self._variables = [halide.Var(name) for name in "cyx"]

    def stage(self, shape, formula):
        func, index = self.hl.Func(), tuple(self._variables[-len(shape) :])
        func[index[::-1]] = self.hl.cast(self.hl.Float(32), formula(*index))
        return self.Stage(func, shape)

    def edge(self, image, n):
        clamp, (height, width) = self.hl.clamp, image.shape
        shape = height + 2 * n, width + 2 * n
        return self.stage(shape, lambda y, x: image[clamp(y - n, 0, height - 1), clamp(x - n, 0, width - 1)])

    def total(self, sizes, term):
        return sum(term(*place) for place in itertools.product(*map(range, sizes)))


class Arrays:
    """A stage is a whole array, and a read of it a slice. `xp` is NumPy, JAX's NumPy or torch."""

    @dataclass(frozen=True)
    class Index:
        count: int
        start: int = 0
        step: int = 1

        def __add__(self, offset):
            return Arrays.Index(self.count, self.start + offset, self.step)

        def __rmul__(self, factor):
            return Arrays.Index(self.count, self.start * factor, self.step * factor)

    class Stage:
        def __init__(self, array):
            self.array = array

        def __getitem__(self, index):
            index = index if isinstance(index, tuple) else (index,)
            return self.array[
                tuple(
                    i if isinstance(i, int) else slice(i.start, i.start + (i.count - 1) * i.step + 1, i.step)
                    for i in index
                )
            ]

    def __init__(self, xp):
        self.xp, self.sqrt, self.minimum, self.maximum = xp, xp.sqrt, xp.minimum, xp.maximum

    def stage(self, shape, formula):
        return self.Stage(formula(*map(self.Index, shape)))

    def edge(self, image, n):
        rows = self.xp.concatenate([image.array[:1]] * n + [image.array] + [image.array[-1:]] * n, 0)
        return self.Stage(self.xp.concatenate([rows[:, :1]] * n + [rows] + [rows[:, -1:]] * n, 1))

    total = Halide.total
