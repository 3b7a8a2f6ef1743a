"""Time compiling a decoder by each route, from its file or module to the first answer, and print a Markdown table.

Each route runs in a new process with no cache, and its answer is compared with eager torch's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from racing import describe_processor, relative_error

ROUTES = {
    "script": "ONNX with past and present, TorchScript exporter",
    "dynamo": "ONNX with past and present, dynamo exporter",
    "fixed": "torch, fixed length",
    "dynamic": "torch, dynamic length",
    "past": "torch with past and present, dynamic lengths",
    "static": "torch with a `StaticCache`, one token",
    "static-dynamic": "torch with a `StaticCache`, dynamic length",
}
ONNX_ROUTES = ("script", "dynamo")
LENGTH, PAST, CAPACITY, MOST_ERROR = 8, 5, 512, 1e-4


def case(route: str, name: str, layers: int | None):
    """A module, its example arguments and their dynamic shapes."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    fewer = {"num_hidden_layers": layers} if layers else {}
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **fewer).eval()
    config, dynamic = network.config, torch.export.Dim.DYNAMIC

    class Plain(torch.nn.Module):
        def forward(self, ids):
            return self.network(ids, use_cache=False).logits

    class WithPast(torch.nn.Module):
        def forward(self, ids, mask, positions, past):
            cache = DynamicCache(config=config)
            for layer, pair in enumerate(zip(past[::2], past[1::2])):
                cache.update(*pair, layer)
            logits = self.network(ids, mask, positions, cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    torch.manual_seed(0)
    ids = torch.randint(config.vocab_size, (1, 1 if route == "static" else LENGTH))
    if route.startswith("static"):
        network.generation_config.update(use_cache=True, cache_implementation="static")
        module = TorchExportableModuleWithStaticCache(network, batch_size=1, max_cache_len=CAPACITY)
        shapes = None if route == "static" else ({1: dynamic}, None, {0: dynamic})
        return module, (ids, None, torch.arange(ids.shape[1])), shapes
    module = (Plain if route in ("fixed", "dynamic") else WithPast)().eval()
    module.network = network
    if isinstance(module, Plain):
        return module, (ids,), None if route == "fixed" else ({1: dynamic},)
    with torch.no_grad():
        network(torch.randint(config.vocab_size, (1, PAST)), None, None, cache := DynamicCache(config=config))
    past = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    args = ids, torch.ones(1, PAST + LENGTH, dtype=torch.int64), torch.arange(PAST, PAST + LENGTH)[None], past
    return module, args, ({1: dynamic}, {1: dynamic}, {1: dynamic}, [{2: dynamic}] * len(past))


def export(route: str, module, args, shapes, path: Path) -> None:
    import torch

    pasts, presents = ([f"{side}.{n}" for n in range(len(args[-1]))] for side in ("past", "present"))
    names = {"input_names": ["ids", "mask", "positions", *pasts], "output_names": ["logits", *presents]}
    axes = {"ids": {1: "length"}, "mask": {1: "total"}, "positions": {1: "length"}, "logits": {1: "length"}}
    axes |= {name: {2: "past"} for name in pasts} | {name: {2: "total"} for name in presents}
    sizes = {"dynamic_shapes": shapes} if route == "dynamo" else {"dynamic_axes": axes}
    with torch.no_grad(), redirect_stdout(sys.stderr):
        torch.onnx.export(module, args, path, dynamo=route == "dynamo", **names, **sizes)


def processor_seconds() -> float:
    return sum(os.times()[:4])


def measure(route: str, name: str, layers: int | None, folder: Path) -> dict:
    import torch
    from torch.utils._pytree import tree_leaves

    import treadle as td

    module, args, shapes = case(route, name, layers)
    path, exports = folder / f"{route}{layers or ''}.onnx", []
    if route in ONNX_ROUTES and not path.exists():
        export(route, module, args, shapes, path)

    def timed_export(*args, export=torch.export.export, **kwargs):
        start = time.perf_counter()
        try:
            return export(*args, **kwargs)
        finally:
            exports.append(time.perf_counter() - start)

    start, used = time.perf_counter(), processor_seconds()
    with mock.patch.object(torch.export, "export", timed_export):
        source = path if route in ONNX_ROUTES else td.from_torch(module, args, dynamic_shapes=shapes)
    model = td.compile(source)
    inputs = [x for x in tree_leaves(args) if x is not None]
    outputs = model.start()(*inputs)
    seconds, used = time.perf_counter() - start, processor_seconds() - used
    with torch.no_grad():
        error = float(relative_error(tree_leaves(outputs), [x.numpy() for x in tree_leaves(module(*args))]))
    units = len({kernel.unit for kernel in model.kernels})
    times = {"seconds": seconds, "processor": used, "export": sum(exports[:1])}  # the later traces are Treadle's
    return {**times, "kernels": len(model.kernels), "units": units, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=", ".join(ROUTES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the hub")
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--folder", type=Path, help="keep the ONNX files here, and use those that are there")
    parser.add_argument("--here", action="store_true", help="run one route in this process, and print JSON")
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(*options.routes, options.model, options.layers, options.folder)))
        return
    print(f"{options.model} on {describe_processor()}\n")
    print("| route | seconds | of those, in torch.export | in Treadle | CPU seconds | kernels | distinct | error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        shared = ["--here", "--model", options.model, "--folder", options.folder or scratch]
        shared += ["--layers", str(options.layers)] if options.layers else []
        for route in options.routes or ROUTES:
            environment = os.environ | {"TREADLE_CACHE_SIZE": "0"}
            run = subprocess.run([sys.executable, __file__, route, *shared], env=environment, capture_output=True)
            if run.returncode:
                sys.exit(f"{ROUTES[route]} failed:\n{run.stderr.decode()[-2000:]}")
            found = json.loads(run.stdout.splitlines()[-1])
            times = found["seconds"], found["export"], found["seconds"] - found["export"], found["processor"]
            cells = *(f"{each:.1f}" for each in times), found["kernels"], found["units"], f"{found['error']:.0e}"
            print(f"| {ROUTES[route]} | {' | '.join(map(str, cells))} |", flush=True)
            if not found["error"] <= MOST_ERROR:
                sys.exit("its answer differs from eager torch's")


if __name__ == "__main__":
    main()
