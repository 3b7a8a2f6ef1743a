"""Race `treadle.compile` on users' own kernels, with no tuning, and print a Markdown table."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import arrays
from loops import PROGRAMS
from pipelines import PIPELINES

sys.path.insert(0, str(Path(__file__).parent.parent))
from racing import Engine, describe_processor, relative_error

PEERS = ("numba", "numpy", "inductor", "jax", "mullapudi", "adams")


def peers_for(name: str) -> list[str]:
    if name in PIPELINES:
        return list(PEERS[1:])
    return list(PEERS[:4] if hasattr(arrays, name) else PEERS[:1])


def race(name: str, options: argparse.Namespace) -> tuple[dict[str, float], float]:
    """The milliseconds of each engine, and Treadle's error against the first peer."""
    with ExitStack() as cleanup:
        scratch, engines = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), []
        for engine in ("treadle", *(peer for peer in peers_for(name) if peer in options.peers)):
            python = sys.executable if engine in ("treadle", "inductor") else options.python
            command = [python, Path(__file__).with_name("engines.py"), engine, name, str(options.threads)]
            engines.append(Engine(engine, command, scratch, cleanup))
        for _ in range(options.rounds):
            for engine in engines:
                engine.take_turn(options.seconds)
        for engine in engines[2:]:
            assert relative_error(engine.outputs(), engines[1].outputs()) < 1e-2, f"{engine.name} disagrees on {name}"
        return {each.name: each.milliseconds for each in engines}, relative_error(*(x.outputs() for x in engines[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*PROGRAMS, *PIPELINES])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--python", default=sys.executable, help="one that has Numba, JAX and Halide")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn (default: %(default)s)")
    options = parser.parse_args()
    print(f"{describe_processor()}, {options.threads} threads. Times are in ms.\n")
    print("| program | Treadle |", " | ".join(options.peers), "| to the best | to Numba | error |")
    print("|---" + "|--:" * (len(options.peers) + 4) + "|")
    to_best, to_numba = [], []
    for name in options.names:
        times, error = race(name, options)
        own = times.pop("treadle")
        to_best.append(own / min(times.values()))
        to_numba += [own / times["numba"]] if "numba" in times else []
        cells = [own, *map(times.get, options.peers), to_best[-1], to_numba[-1] if "numba" in times else None]
        print(f"| {name} |", " | ".join("" if x is None else f"{x:.2f}" for x in cells), f"| {error:.0e} |", flush=True)
    for title, ratios in (("the best peer", to_best), ("Numba", to_numba)):
        if ratios:
            print(f"\nTo {title}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
