"""Load a Q4_0 model of Mistral 7B's shape, with random weights and more and more of its layers."""

import argparse
import resource
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
from files import open_writer
from run import SERVER

from treadle.llm.checkpoint import Config

sys.path.append(str(Path(__file__).parents[1]))
from racing import Engine

WIDTH, HIDDEN, VOCABULARY = 4096, 14336, 32000
LAYER = {
    **dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,)),
    **dict.fromkeys(("attn_q", "attn_output"), (WIDTH, WIDTH)),
    **dict.fromkeys(("attn_k", "attn_v"), (WIDTH // 4, WIDTH)),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (HIDDEN, WIDTH)),
    "ffn_down": (WIDTH, HIDDEN),
}


def write_model(path: Path, layers: int) -> None:
    """One tensor at a time."""
    frequencies, rng = tuple(1e4 ** -(np.arange(64) / 64)), np.random.default_rng(0)
    writer = open_writer(
        path, Config("llama", layers, WIDTH, HIDDEN, 32, 8, 128, VOCABULARY, 4096, 1e-5, frequencies, True)
    )
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in LAYER.items()}
    for name, (rows, *columns) in shapes.items():
        kind, size = (gguf.GGMLQuantizationType.Q4_0, rows * columns[0] // 32 * 18) if columns else (None, 4 * rows)
        writer.add_tensor_info(f"{name}.weight", (rows, *columns), np.dtype("float32"), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for rows, *columns in shapes.values():
        data = rng.integers(0, 1 << 16, (rows * columns[0] // 32, 9), "uint16") if columns else np.ones(rows, "float32")
        if columns:
            data[:, 0] = np.float16(0.002).view("uint16") | data[:, 0] & 0x8000
        writer.write_tensor_data(data)
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[8, 16, 32])
    parser.add_argument("--threads", default="2")
    options = parser.parse_args()
    print("| layers | file MB | cold s | its peak MB | warm s | resident MB | prompt of 128 | decode |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    for layers in sorted(options.layers):
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "model.gguf"), layers)
            command = [sys.executable, SERVER, "treadle", path, options.threads]
            with ExitStack() as cleanup:
                cold = Engine("treadle", command, Path(folder), cleanup).first_answer
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
            with ExitStack() as cleanup:
                warm = Engine("treadle", command, Path(folder), cleanup)
                rates = f"{128 / warm.seconds_for(128):.1f} | {1 / warm.seconds_for(0):.1f}"
            start = f"{cold:.1f} | {peak / 1e6:,.0f} | {warm.first_answer:.1f} | {warm.resident_bytes / 1e6:,.0f}"
            print(f"| {layers} | {path.stat().st_size / 1e6:,.0f} | {start} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
