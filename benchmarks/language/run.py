"""Race `treadle.llm` against llama.cpp on the same GGUF files, and print Markdown tables."""

import argparse
import pydoc_data.topics
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from engines import open_engine
from files import FOLDER, gguf_file

import treadle as td
from treadle import llm, te

sys.path.append(str(Path(__file__).parents[1]))
from racing import Engine, describe_processor

FILES = ["135M:Q4_0", "135M:Q8_0", "135M:Q4_K_M", "360M:Q4_0"]
PEERS, LENGTHS = ("plain", "flash"), (128, 2048)
SERVER = Path(__file__).with_name("engines.py")


def bandwidth(threads: int) -> float:
    """Bytes a second, of a sum over an array that no cache holds."""
    array, k = np.ones((2048, 1 << 16), "int32"), te.reduce_axis((0, 1 << 16), "k")
    x = te.placeholder(array.shape, "int32")
    total = td.compile([x, te.compute((2048,), lambda row: te.sum(x[row, k], k))], threads=threads)
    return array.nbytes / total.time(array, np.empty(2048, "int32")).min


def race(path: Path, threads: int, rounds: int) -> tuple[dict, str]:
    """Tokens a second by length, phase and engine; and the cells about starting and memory."""
    rates = defaultdict(lambda: defaultdict(list))
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))

        def start(name: str) -> Engine:
            return Engine(name, [sys.executable, SERVER, name, path, str(threads)], scratch, cleanup)

        cold, own, *peers = map(start, ("treadle", "treadle", *PEERS))
        for length in LENGTHS * rounds:
            for engine in (own, *peers):
                rates[length, "prompt"][engine.name].append(length / engine.seconds_for(length))
                rates[length, "decode"][engine.name].append(1 / engine.seconds_for(0))
    cells = f"{cold.first_answer:.1f} | {own.first_answer:.2f} | {own.resident_bytes / 1e6:.0f}"
    return {case: {name: statistics.median(each) for name, each in by.items()} for case, by in rates.items()}, cells


def log_probabilities(engine: str, path: Path, tokens: list[int], threads: int) -> np.ndarray:
    _, feed = open_engine(engine, str(path), threads)
    logits = np.array([feed([token]) for token in tokens], "float64")
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def divergences(path: Path, reference: Path, threads: int) -> list[float]:
    """Treadle's and llama.cpp's mean KL divergence from llama.cpp on the float16 file, over Python's own manual."""
    tokens = llm.load(path).tokenizer.encode(pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["naming"])
    true, *others = (
        log_probabilities(engine, file, tokens[:1024], threads)
        for engine, file in (("plain", reference), ("treadle", path), ("plain", path))
    )
    return [(np.exp(true) * (true - other)).sum(1).mean() for other in others]


def bytes_for_token(path: Path, length: int) -> int:
    config = llm.load(path).config
    return path.stat().st_size + length * config.layers * config.groups * config.features * 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="a size of SmolLM2 and a type, as in 135M:Q4_0")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios, facts = defaultdict(list), []
    print(f"{describe_processor()}, {options.threads} threads.\n")
    print("| SmolLM2 | tokens | prompt | llama.cpp | ratio | decode | llama.cpp | ratio | of bandwidth |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for size, kind in (each.split(":") for each in options.files):
        path, reference = (gguf_file(size, each, options.folder) for each in (kind, "F16"))
        (rates, start), most = race(path, options.threads, options.rounds), bandwidth(options.threads)
        for length in LENGTHS:
            cells = []
            for phase in ("prompt", "decode"):
                own, peer = rates[length, phase]["treadle"], max(map(rates[length, phase].get, PEERS))
                ratios[phase].append(own / peer)
                cells.append(f"{own:,.0f} | {peer:,.0f} | {own / peer:.2f}")
            share = own * bytes_for_token(path, length) / most
            print(
                f"| {size} {kind} | {length:,} | {' | '.join(cells)} | {share:.0%} of {most / 1e9:.0f} GB/s |",
                flush=True,
            )
        own, peer = divergences(path, reference, options.threads)
        facts.append(f"| {size} {kind} | {own:.4f} | {peer:.4f} | {path.stat().st_size / 1e6:.0f} | {start} |")
    print("\n" + ", ".join(f"{phase}: {statistics.geometric_mean(each):.2f}" for phase, each in ratios.items()))
    print("\n| SmolLM2 | KL divergence | llama.cpp's | file MB | cold s | warm s | resident MB |")
    print("|---|--:|--:|--:|--:|--:|--:|", *facts, sep="\n")


if __name__ == "__main__":
    main()
