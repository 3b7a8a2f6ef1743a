"""Compare `treadle.quantize` with ONNX Runtime's quantisers at the same settings, and print a Markdown table."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from models import feeds_for, fetch, quantize_statically
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import treadle as td

CASES = [
    ("minilm", "int4", 32),
    ("minilm", "int4", 128),
    ("minilm", "int8", 32),
    ("minilm", "static", None),
    ("resnet50", "static", None),
    ("mobilenetv2", "static", None),
]


def unseen(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Inputs like those that calibrate, but not the same."""
    rng = np.random.default_rng(1)
    return {key: x if "mask" in key else rng.permuted(x, axis=-1) for key, x in feeds.items()}


def peer_file(source: Path, feeds: dict[str, np.ndarray], kind: str, block: int | None, path: Path) -> Path:
    newer = onnx.version_converter.convert_version(onnx.load(source), 21)  # for int4, and a scale for each channel
    if block is None:
        quantize_statically(newer, feeds, path, reduce_range=False)
    else:  # it has no 8-bit embeddings
        kinds = ("MatMul", "Gather")[: 2 if kind == "int4" else 1]
        quantizer = MatMulNBitsQuantizer(newer, bits=int(kind[3:]), block_size=block, op_types_to_quantize=kinds)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
    return path


def run_as_written(path: Path, feeds: dict[str, np.ndarray]) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


def main() -> None:
    logging.disable(logging.WARNING)
    print(
        "| model | weights | block | error | ONNX Runtime's | file MB | ONNX Runtime's |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name, kind, block in CASES:
        source, feeds = fetch(name), feeds_for(name)
        options = {"calibration": [feeds]} if block is None else {"weights": kind, "block_size": block}
        if kind == "int8":
            options["skip"] = "*Gather"
        with tempfile.TemporaryDirectory() as folder:
            model, fresh = td.compile(td.quantize(source, **options)), unseen(feeds)
            model.save(own := Path(folder, "own.treadle"))
            peer, true = peer_file(source, feeds, kind, block, Path(folder, "peer.onnx")), run_as_written(source, fresh)
            found = next(iter(model.run(fresh).values())), run_as_written(peer, fresh)
            errors = " | ".join(f"{np.linalg.norm(x - true) / np.linalg.norm(true):.4f}" for x in found)
            sizes = " | ".join(f"{path.stat().st_size / 1e6:.1f}" for path in (own, peer))
        print(
            f"| {name} | {'int8, activations too' if block is None else kind} | {block or ''} | {errors} | {sizes} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
