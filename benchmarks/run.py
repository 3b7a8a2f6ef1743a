"""Race Treadle against ONNX Runtime, and OpenVINO if it is installed, and print the results as a Markdown table.

Each engine has its own process. They take turns, so that drift in the machine's speed hits all alike, and the ones
that wait are stopped, because an idle thread pool spins.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import models
from racing import Engine, EngineFailed, describe_processor, relative_error

TITLES = {"treadle": "Treadle", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
MEGABYTE = 10**6


def start(name: str, path: Path, options: argparse.Namespace, scratch: Path, cleanup: ExitStack) -> Engine:
    settings = {key: getattr(options, key) for key in ("threads", "target", "precision", "symbolic")}
    command = [sys.executable, Path(__file__).with_name("engine.py"), name, path, json.dumps(settings)]
    # OpenVINO obeys this. ONNX Runtime has no such switch.
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if "--isa=avx2" in options.target else {}
    return Engine(name, command, scratch, cleanup, **variables)


def race(path: Path, peers: list[str], options: argparse.Namespace) -> list[str]:
    """The model's row of the table. The first peer is the reference; any other may refuse the model."""
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        rivals = [start(peers[0], path, options, scratch, cleanup)]
        for name in peers[1:]:
            try:
                rivals.append(start(name, path, options, scratch, cleanup))
            except EngineFailed as failure:
                print(f"{path}: {failure}", file=sys.stderr)
        with ExitStack() as early_cleanup:
            cold = start("treadle", path, options, scratch, early_cleanup)
        warm = start("treadle", path, options, scratch, cleanup)
        for _ in range(options.rounds):
            for engine in (warm, *rivals):
                engine.take_turn(options.seconds)
        errors = {engine.name: relative_error(engine.outputs(), rivals[0].outputs()) for engine in (warm, *rivals[1:])}
        shares = [f"{warm.share_of_peak():.0%}"] if options.peak else []
    resident = max(cold.resident_bytes, warm.resident_bytes)
    times = {engine.name: f"{engine.milliseconds:.2f}" for engine in (warm, *rivals)}
    return [
        path.stem,
        *(times.get(name, "refused") for name in ("treadle", *peers)),
        f"{warm.milliseconds / rivals[0].milliseconds:.2f}",
        f"{warm.milliseconds / min(rival.milliseconds for rival in rivals):.2f}",
        *(f"{errors[name]:.1e}" if name in errors else "refused" for name in rounding_engines(peers, options)),
        *shares,
        f"{cold.first_answer:.1f}",
        f"{warm.first_answer:.1f}",
        f"{resident / MEGABYTE:.0f} ({memory_limit(path) / MEGABYTE:.0f})",
    ]


def rounding_engines(peers: list[str], options: argparse.Namespace) -> list[str]:
    """Those whose errors are shown. The reference computes in float32 whatever the precision."""
    return ["treadle", *(peers[1:] if options.precision != "float32" else ())]


def memory_limit(path: Path) -> float:
    """1.5 times the weights, which are the file and any named like NAME.onnx.data, plus 300 MB."""
    weights = sum(file.stat().st_size for file in path.parent.iterdir() if file.name.startswith(path.name))
    return 1.5 * weights + 300 * MEGABYTE


def describe_machine(peers: list[str], options: argparse.Namespace) -> str:
    versions = ", ".join(f"{TITLES[name]} {importlib.metadata.version(name)}" for name in peers)
    return (
        f"{describe_processor()}, {options.threads} threads, {options.precision}, "
        f"target `{options.target}`, medians of {options.rounds} turns. {versions}."
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = f"{', '.join(models.NAMES)} (default: all), or an ONNX file whose inputs are in an .npz of the same name"
    parser.add_argument("names", nargs="*", metavar="MODEL", help=choices)
    parser.add_argument("--models", type=Path, default=models.FOLDER, metavar="DIR", help="where the named models are")
    parser.add_argument("--threads", type=int, default=2, help="for every engine (default: %(default)s)")
    parser.add_argument("--target", default="cpu", help='Treadle\'s target, such as "cpu --isa=avx2"')
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32", help="but for ONNX Runtime")
    parser.add_argument("--symbolic", action="store_true", help="compile once for all sizes, not for the inputs'")
    parser.add_argument("--peak", action="store_true", help="show Treadle's share of the cores' float32 peak")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each engine (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a turn (default: %(default)s)")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    for name in options.names:
        if name not in models.NAMES and not (Path(name).is_file() and Path(name).with_suffix(".npz").is_file()):
            parser.error(f"{name!r} is none of {choices}")
    if not importlib.util.find_spec("onnxruntime"):
        parser.error('ONNX Runtime is the reference: pip install -e ".[bench]"')
    return options


def main() -> int:
    options = parse_arguments()
    peers = [name for name in ("onnxruntime", "openvino") if importlib.util.find_spec(name)]
    paths = [
        models.fetch(name, options.models) if name in models.NAMES else Path(name)
        for name in options.names or models.NAMES
    ]
    header = ["model", *(f"{TITLES[name]} ms" for name in ("treadle", *peers))]
    header += ["to ONNX Runtime", "to fastest peer", "error"]
    header += [f"{TITLES[name]}'s error" for name in rounding_engines(peers, options)[1:]]
    header += [*["of peak"] * options.peak, "cold s", "warm s", "resident MB (limit)"]
    print(describe_machine(peers, options), end="\n\n")
    print("|", " | ".join(header), "|")
    print("|---" + "|--:" * (len(header) - 1) + "|", flush=True)
    status = 0
    for path in paths:
        try:
            print("|", " | ".join(race(path, peers, options)), "|", flush=True)
        except EngineFailed as failure:
            print(f"{path}: {failure}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
