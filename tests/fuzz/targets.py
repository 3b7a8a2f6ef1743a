"""Mutated and made-up targets. One that is accepted prints as itself, and a model that is compiled for it is right."""

import pickle
from random import Random

import treadle as td
from fuzz.graphs import compare, grow, random_model
from fuzz.mutation import mutated_text, showing

_TEXTS = (
    "cpu --isa=avx2 --features=+avxvnni,-fma --vector-bits=256 --vector-registers=16 --l2-bytes=4096",
    "cpu --isa=neon --fast-products=0 --device=mine",
    "c --vectors=1 --openmp=0 --device=mine",
    "cuda --arch=sm_90 --max-threads-per-block=256 --warp-size=32",
    "opencl --max_num_threads=64 --max-shared-bytes=1024",
)
_WORDS = (
    "",
    "=",
    "--",
    ",",
    "\0",
    "\n",
    "\ud800",
    "²",
    "٣",
    "9" * 5000,
    "1e3",
    "$ $",
    "llvm",
    "sse2",
    "avx512",
    "cuda",
)
_MUTANTS = 200


def check(seed):
    random = Random(seed)
    for _ in range(_MUTANTS):
        text = mutated_text(random, random.choice(_TEXTS), _WORDS)
        with showing(text):
            try:
                target = td.Target(text)
            except td.TargetError:
                yield "refused"
                continue
            assert td.Target(str(target)) == target == pickle.loads(pickle.dumps(target))
            yield "accepted"
    bits, registers = random.choice([64, 128, 512, 1024]), random.choice([1, 2, 3, 5, 8, 64, 10**6, 10**10])
    text = f"cpu --vector-bits={bits} --vector-registers={registers} --l2-bytes={random.choice([1, 100, 10**10])}"
    g, outputs = grow(seed, most_moves=3, kinds=["image"])
    with showing(text):
        try:
            compare(g, random_model(g, outputs), text)
            yield "right"
        except (td.TargetError, td.UnsupportedError):
            yield "refused"
