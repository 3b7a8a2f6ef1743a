"""Those of the programs in `loops` that can be written with whole arrays. `xp` is NumPy, JAX's NumPy or torch.

Each takes the program's arguments, and returns its last results.
"""


def n_body(xp, position, mass, _):
    apart = position[None] - position[:, None]
    square = (apart * apart).sum(-1) + 0.01
    return ((apart * (mass / (square * xp.sqrt(square)))[..., None]).sum(1),)


def _with_interior(xp, old, new):
    middle = xp.concatenate([old[1:-1, :1], new, old[1:-1, -1:]], 1)
    return xp.concatenate([old[:1], middle, old[-1:]], 0)


def jacobi(xp, a, b):
    for _ in range(10):
        b = _with_interior(xp, b, (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) * 0.25)
        a = _with_interior(xp, a, (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:]) * 0.25)
    return a, b


def scan_rows(xp, x, _):
    return (xp.cumsum(x, 1),)


def matmul(xp, a, b, _):
    return (a @ b,)


def distances(xp, x, y, _):
    return (xp.sqrt(((x[:, None] - y[None]) ** 2).sum(-1)),)


def moments(xp, x, _):
    return (xp.stack([x.sum(), (x * x).sum(), x.max()]),)


def row_argmin(xp, x, _):
    return (x.argmin(1),)


def life(xp, old, _):
    count = sum(xp.roll(old, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    return ((count == 3) | ((count == 2) & (old == 1)),)


def correlate(xp, image, taps, out):
    height, width = out.shape
    return (sum(image[p : p + height, q : q + width] * taps[p, q] for p in range(5) for q in range(5)),)


def softmax(xp, x, _):
    powers = xp.exp(x - xp.amax(x, 1)[:, None])
    return (powers / powers.sum(1)[:, None],)
