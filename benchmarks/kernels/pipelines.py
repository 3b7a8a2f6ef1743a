"""Pipelines of stages, each a formula for one element. Every engine gets the same text, by way of its own `e`.

`e.stage(shape, formula)` makes a stage, `e.edge(image, n)` repeats an image's border n times, and
`e.total(sizes, term)` sums over a small window.
"""

import numpy as np

RNG = np.random.default_rng(0)
PIPELINES = {}
H, W = 1536, 2560


def pipeline(*shapes):
    def register(function):
        PIPELINES[function.__name__] = function, lambda: [RNG.random(shape, "float32") for shape in shapes]
        return function

    return register


@pipeline((H + 2, W + 2))
def blur(e, image):
    across = e.stage((H + 2, W), lambda y, x: (image[y, x] + image[y, x + 1] + image[y, x + 2]) * (1 / 3))
    return e.stage((H, W), lambda y, x: (across[y, x] + across[y + 1, x] + across[y + 2, x]) * (1 / 3))


@pipeline((H + 4, W + 4))
def harris(e, g):
    inner = H + 2, W + 2

    def box(a):
        return e.stage((H, W), lambda y, x: sum(a[y + i, x + j] for i in range(3) for j in range(3)))

    dx = e.stage(inner, lambda y, x: sum((g[y + i, x + 2] - g[y + i, x]) * w for i, w in enumerate((0.1, 0.2, 0.1))))
    dy = e.stage(inner, lambda y, x: sum((g[y + 2, x + j] - g[y, x + j]) * w for j, w in enumerate((0.1, 0.2, 0.1))))
    xx, yy, xy = (
        box(e.stage(inner, lambda y, x, a=a, b=b: a[y, x] * b[y, x])) for a, b in ((dx, dx), (dy, dy), (dx, dy))
    )
    trace = e.stage((H, W), lambda y, x: xx[y, x] + yy[y, x])
    return e.stage((H, W), lambda y, x: xx[y, x] * yy[y, x] - xy[y, x] * xy[y, x] - trace[y, x] * trace[y, x] * 0.04)


@pipeline((3, H, W))
def unsharp(e, image):
    weights = list(enumerate((0.02, 0.1, 0.23, 0.3, 0.23, 0.1, 0.02)))
    gray = e.edge(e.stage((H, W), lambda y, x: image[0, y, x] * 0.3 + image[1, y, x] * 0.6 + image[2, y, x] * 0.1), 3)
    down = e.stage((H, W + 6), lambda y, x: sum(gray[y + i, x] * w for i, w in weights))
    smooth = e.stage((H, W), lambda y, x: sum(down[y, x + j] * w for j, w in weights))
    gain = e.stage((H, W), lambda y, x: (gray[y + 3, x + 3] * 2 - smooth[y, x]) / (gray[y + 3, x + 3] + 0.1))
    return e.stage((3, H, W), lambda c, y, x: image[c, y, x] * gain[y, x])


@pipeline((1024, 1024))
def sweeps(e, a):
    for _ in range(8):
        p = e.edge(a, 1)
        a = e.stage(
            (1024, 1024), lambda y, x, p=p: (p[y, x + 1] + p[y + 1, x] + p[y + 1, x + 2] + p[y + 2, x + 1]) * 0.25
        )
    return a


@pipeline((H + 8, W + 8), (9,))
def separable(e, image, taps):
    across = e.stage((H + 8, W), lambda y, x: e.total([9], lambda k: image[y, x + k] * taps[k]))
    return e.stage((H, W), lambda y, x: e.total([9], lambda k: across[y + k, x] * taps[k]))


@pipeline((H, W))
def opening(e, image):
    for pick in (e.minimum, e.maximum):
        p = e.edge(image, 1)
        r = e.stage((H + 2, W), lambda y, x, p=p, pick=pick: pick(pick(p[y, x], p[y, x + 1]), p[y, x + 2]))
        image = e.stage((H, W), lambda y, x, r=r, pick=pick: pick(pick(r[y, x], r[y + 1, x]), r[y + 2, x]))
    return image


@pipeline((H + 6, W + 6))
def halve_twice(e, image):
    for h, w in ((H // 2 + 2, W // 2 + 2), (H // 4, W // 4)):
        taps = list(enumerate((0.125, 0.375, 0.375, 0.125)))
        down = e.stage((h, 2 * w + 2), lambda y, x, a=image, taps=taps: sum(a[2 * y + i, x] * t for i, t in taps))
        image = e.stage((h, w), lambda y, x, a=down, taps=taps: sum(a[y, 2 * x + j] * t for j, t in taps))
    return image


@pipeline((H + 4, W + 4))
def edges(e, image):
    inner = H + 2, W + 2
    smooth = e.stage(inner, lambda y, x: e.total([3, 3], lambda i, j: image[y + i, x + j]))
    dx = e.stage((H, W), lambda y, x: smooth[y + 1, x + 2] - smooth[y + 1, x])
    dy = e.stage((H, W), lambda y, x: smooth[y + 2, x + 1] - smooth[y, x + 1])
    return e.stage((H, W), lambda y, x: e.sqrt(dx[y, x] * dx[y, x] + dy[y, x] * dy[y, x]))
