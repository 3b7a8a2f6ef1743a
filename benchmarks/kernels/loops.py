"""Programs as a Numba user writes them. Treadle gets the same text, with `range` in place of `prange`.

Each takes its inputs and then its results. `inputs` makes them all.
"""

import math

import numpy as np
from numpy import float32

prange = range
RNG = np.random.default_rng(0)
PROGRAMS = {}


def program(*shapes, results=1):
    """A shape stands for random float32 numbers, and a function for the array that it makes."""

    def register(function):
        def arrays():
            return [shape() if callable(shape) else RNG.random(shape, "float32") for shape in shapes]

        PROGRAMS[function.__name__] = function, arrays, results
        return function

    return register


def integers(shape, limit, dtype="int32"):
    return lambda: RNG.integers(0, limit, shape).astype(dtype)


@program((4096, 3), (4096,), (4096, 3))
def n_body(position, mass, force):
    for i in prange(position.shape[0]):
        fx, fy, fz = float32(0), float32(0), float32(0)
        for j in range(position.shape[0]):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            square = dx * dx + dy * dy + dz * dz + float32(0.01)
            pull = mass[j] / (square * math.sqrt(square))
            fx += dx * pull
            fy += dy * pull
            fz += dz * pull
        force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


@program((1024, 1024), (1024, 1024), results=2)
def jacobi(a, b):
    for _ in range(10):
        for i in prange(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]) * float32(0.25)
        for i in prange(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = (b[i - 1, j] + b[i + 1, j] + b[i, j - 1] + b[i, j + 1]) * float32(0.25)


@program((2560, 2560), (2560, 2560), (2560, 2560), results=2)
def waves(speed, now, before):
    for _ in range(6):
        for i in prange(1, now.shape[0] - 1):
            for j in range(1, now.shape[1] - 1):
                bend = now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1] - now[i, j] * float32(4)
                before[i, j] = now[i, j] - before[i, j] * float32(0.5) + speed[i, j] * bend * float32(0.1)
        for i in prange(1, now.shape[0] - 1):
            for j in range(1, now.shape[1] - 1):
                now[i, j] = (now[i, j] + before[i, j]) * float32(0.5)


@program((96, 96, 96), (96, 96, 96), results=2)
def heat_3d(a, b):
    n = a.shape[0]
    for _ in range(5):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    around = a[i - 1, j, k] + a[i + 1, j, k] + a[i, j - 1, k] + a[i, j + 1, k]
                    b[i, j, k] = (around + a[i, j, k - 1] + a[i, j, k + 1] + a[i, j, k] * float32(2)) * float32(0.125)
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    a[i, j, k] = b[i, j, k]


@program((2048, 2048), (2048, 2048))
def filter_columns(x, y):
    for j in prange(x.shape[1]):
        state = float32(0)
        for i in range(x.shape[0]):
            state = float32(0.9) * state + float32(0.1) * x[i, j]
            y[i, j] = state


@program((2048, 2048), (2048, 2048))
def scan_rows(x, y):
    for i in prange(x.shape[0]):
        total = float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total


@program(integers((2048, 4096), 256, "uint8"), integers(256, 1))
def histogram(image, counts):
    for value in range(256):
        counts[value] = 0
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            counts[image[i, j]] += 1


def _row_starts():
    lengths = RNG.multinomial(2_000_000, np.full(100_000, 1e-5))
    return np.concatenate([[0], lengths.cumsum()]).astype("int32")


@program(_row_starts, integers(2_000_000, 100_000), (2_000_000,), (100_000,), (100_000,))
def sparse_matvec(starts, columns, values, x, y):
    for i in prange(y.shape[0]):
        total = float32(0)
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total


@program((512, 512), (512, 512), (512, 512))
def matmul(a, b, c):
    for i in prange(a.shape[0]):
        for j in range(b.shape[1]):
            total = float32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total


@program((1000, 64), (1200, 64), (1000, 1200))
def distances(x, y, d):
    for i in prange(x.shape[0]):
        for j in range(y.shape[0]):
            total = float32(0)
            for k in range(x.shape[1]):
                total += (x[i, k] - y[j, k]) * (x[i, k] - y[j, k])
            d[i, j] = math.sqrt(total)


@program((50_000, 16), (24, 16), integers(50_000, 1), (24, 16), results=2)
def k_means(points, centres, labels, sums):
    for i in prange(points.shape[0]):
        best, nearest = float32(1e30), 0
        for c in range(centres.shape[0]):
            distance = float32(0)
            for k in range(points.shape[1]):
                distance += abs(points[i, k] - centres[c, k])
            if distance < best:
                best, nearest = distance, c
        labels[i] = nearest
    for c in range(sums.shape[0]):
        for k in range(sums.shape[1]):
            sums[c, k] = 0
    for i in range(points.shape[0]):
        for k in range(points.shape[1]):
            sums[labels[i], k] += points[i, k]


@program(integers((512, 768), 1))
def mandelbrot(steps):
    for i in prange(steps.shape[0]):
        for j in range(steps.shape[1]):
            real, imaginary = float32(j) / float32(256) - float32(2), float32(i) / float32(256) - float32(1)
            x, y, count = float32(0), float32(0), 0
            while x * x + y * y < float32(4) and count < 100:
                x, y = x * x - y * y + real, float32(2) * x * y + imaginary
                count += 1
            steps[i, j] = count


@program((1_000_000,), (1_000_000,), (1_000_000,), (1_000_000,), (1_000_000,), results=2)
def black_scholes(price, strike, years, call, put):
    for i in prange(price.shape[0]):
        s, k, t = price[i] + float32(1), strike[i] + float32(1), years[i] + float32(0.1)
        spread = float32(0.3) * math.sqrt(t)
        d = (math.log(s / k) + float32(0.065) * t) / spread
        discounted = k * math.exp(float32(-0.02) * t)
        first = float32(0.5) + float32(0.5) * math.erf(d * float32(0.70710678))
        second = float32(0.5) + float32(0.5) * math.erf((d - spread) * float32(0.70710678))
        value = s * first - discounted * second
        call[i] = value
        put[i] = value - s + discounted


@program((384, 384), (384,))
def shortest_paths(d, row):
    for k in range(d.shape[0]):
        for j in range(d.shape[0]):
            row[j] = d[k, j]
        for i in prange(d.shape[0]):
            through = d[i, k]
            for j in range(d.shape[0]):
                d[i, j] = min(d[i, j], through + row[j])


@program((600, 400), (600, 600))
def lower_gram(a, c):
    for i in prange(a.shape[0]):
        for j in range(i + 1):
            total = float32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * a[j, k]
            c[i, j] = total


@program((4_000_000,), (3,))
def moments(x, found):
    total, squares, largest = float32(0), float32(0), float32(0)
    for i in prange(x.shape[0]):
        total += x[i]
        squares += x[i] * x[i]
        largest = max(largest, x[i])
    found[0], found[1], found[2] = total, squares, largest


@program((2048, 2048), integers(2048, 1))
def row_argmin(x, places):
    for i in prange(x.shape[0]):
        least, place = x[i, 0], 0
        for j in range(x.shape[1]):
            if x[i, j] < least:
                least, place = x[i, j], j
        places[i] = place


@program(integers((1024, 1024), 2, "uint8"), integers((1024, 1024), 1, "uint8"))
def life(old, new):
    n = old.shape[0]
    for i in prange(n):
        for j in range(n):
            up, down, left, right = (i - 1) % n, (i + 1) % n, (j - 1) % n, (j + 1) % n
            sides = old[up, left] + old[up, right] + old[i, left] + old[i, right] + old[down, left] + old[down, right]
            count = sides + old[up, j] + old[down, j]
            new[i, j] = 1 if count == 3 or (count == 2 and old[i, j] == 1) else 0


@program((1024, 1024), (5, 5), (1020, 1020))
def correlate(image, taps, out):
    for i in prange(out.shape[0]):
        for j in range(out.shape[1]):
            total = float32(0)
            for p in range(5):
                for q in range(5):
                    total += image[i + p, j + q] * taps[p, q]
            out[i, j] = total


@program((1024, 1000), (1024, 1000))
def softmax(x, y):
    for i in prange(x.shape[0]):
        largest = x[i, 0]
        for j in range(x.shape[1]):
            if x[i, j] > largest:
                largest = x[i, j]
        total = float32(0)
        for j in range(x.shape[1]):
            y[i, j] = math.exp(x[i, j] - largest)
            total += y[i, j]
        for j in range(x.shape[1]):
            y[i, j] /= total


@program(integers(2000, 4), integers(2000, 4), integers((2001, 2001), 1))
def common_subsequence(a, b, lengths):
    for i in range(1, a.shape[0] + 1):
        for j in range(1, b.shape[0] + 1):
            if a[i - 1] == b[j - 1]:
                lengths[i, j] = lengths[i - 1, j - 1] + 1
            else:
                lengths[i, j] = max(lengths[i - 1, j], lengths[i, j - 1])
