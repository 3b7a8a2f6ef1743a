"""Race attention against torch's `scaled_dot_product_attention`, and print a Markdown table."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from engine import serve
from racing import Engine, describe_processor, relative_error

CASES = {
    "causal, 2,048 tokens, 12 heads of 64": (12, 12, 2048, 2048, 64, True),
    "causal, 2,048 tokens, 32 heads of 128 in 8 groups": (32, 8, 2048, 2048, 128, True),
    "causal, 8,192 tokens, 4 heads of 64": (4, 4, 8192, 8192, 64, True),
    "causal, 512 tokens, 12 heads of 64": (12, 12, 512, 512, 64, True),
    "no mask, 1,500 tokens, 6 heads of 64": (6, 6, 1500, 1500, 64, False),
    "one query by 4,096 keys, 32 heads of 128 in 8 groups": (32, 8, 1, 4096, 128, False),
}


def start(engine: str, title: str, threads: str):
    import torch

    heads, groups, queries, keys, features, is_causal = CASES[title]
    shapes = [(1, heads, queries, features), *[(1, groups, keys, features)] * 2]
    arrays = [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate(shapes)]
    tensors = tuple(map(torch.from_numpy, arrays))

    class Attention(torch.nn.Module):
        def forward(self, query, key, value):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(query, key, value, is_causal=is_causal, enable_gqa=heads != groups)

    module = Attention()
    if engine == "torch":
        torch.set_num_threads(int(threads))
        return lambda: [module(*tensors).numpy()]
    import treadle

    model = treadle.compile(treadle.from_torch(module, tensors), threads=int(threads))
    return lambda: [model(*arrays)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(f"{describe_processor()}, {options.threads} threads.\n")
    print("| case | Treadle ms | torch ms | to torch |\n|---|--:|--:|--:|")
    for title in CASES:
        with ExitStack() as cleanup:
            scratch, command = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), [sys.executable, __file__]
            own, peer = engines = [
                Engine(name, [*command, "--serve", name, title, options.threads], scratch, cleanup)
                for name in ("treadle", "torch")
            ]
            assert relative_error(own.outputs(), peer.outputs()) < 1e-5, title
            for engine in engines * options.rounds:
                engine.take_turn(0.1)
            ratio = own.milliseconds / peer.milliseconds
            print(f"| {title} | {own.milliseconds:.1f} | {peer.milliseconds:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    serve(lambda: start(*sys.argv[2:-1]), sys.argv[-1]) if sys.argv[1:2] == ["--serve"] else main()
