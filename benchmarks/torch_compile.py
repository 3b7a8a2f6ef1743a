"""Race `torch.compile(backend="treadle")` against Inductor, default against default and frozen against frozen.

Needs the `bench` extra, g++ and Hugging Face. All take turns, so that drift in the machine's speed hits them alike,
and each turn begins with a pause, in which the idle threads of the turn before stop spinning.
"""

import argparse
import statistics
import time

import models
import networks
import torch
import torch._inductor.config
from engine import median_seconds
from racing import describe_processor, relative_error

PAUSE = 0.3
"""In seconds."""
TOLERANCE = 1e-4


def race(name: str, options: argparse.Namespace) -> list[str]:
    """The model's row of the table."""
    feeds = models.feeds_for(name)
    network = networks.build(name.removesuffix("_batch8"), list(feeds)).eval()
    tensors = list(map(torch.from_numpy, feeds.values()))
    torch.compiler.reset()
    expected, compiled, errors = [x.numpy() for x in network(*tensors)], [], []
    for freeze in (False, True):
        ours = {"threads": options.threads, "freeze": freeze}
        for backend, settings in (("treadle", ours), ("inductor", {"freezing": freeze})):
            compiled.append(torch.compile(network, backend=backend, fullgraph=True, options=settings))
            with torch._inductor.config.patch(freezing=freeze and backend == "inductor"):  # TorchDynamo reads it too
                errors += (relative_error([x.numpy() for x in compiled[-1](*tensors)], expected) for _ in range(2))
    if not all(error <= TOLERANCE for error in errors):
        raise SystemExit(f"{name}: the outputs differ from eager torch's by {errors}")
    turns = {module: [] for module in (network, *compiled)}
    for _ in range(options.rounds):
        for module, seconds in turns.items():
            time.sleep(PAUSE)
            seconds.append(median_seconds(lambda module=module: module(*tensors), options.seconds))
    eager, *times = [1e3 * statistics.median(seconds) for seconds in turns.values()]
    pairs = [f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}" for ours, theirs in (times[:2], times[2:])]
    return [name, f"{eager:.1f}", *pairs, f"{max(errors):.1e}"]


def main() -> None:
    names = (*models.CORE, *(f"{name}_batch8" for name in models.CORE))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(names)} (default: the first five)")
    parser.add_argument("--threads", type=int, default=2, help="for torch and Treadle (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a turn (default: %(default)s)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no model {unknown[0]!r}; the models are {', '.join(names)}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    torch.set_num_threads(options.threads)
    print(f"{describe_processor()}, {options.threads} threads, medians of {options.rounds} turns.", end=" ")
    print(f"Torch {torch.__version__}.\n")
    print("| model | eager ms | default ms | Inductor | ratio | frozen ms | Inductor | ratio | error |")
    print("|---" + "|--:" * 8 + "|", flush=True)
    with torch.no_grad():
        for name in options.names or models.CORE:
            print("|", " | ".join(race(name, options)), "|", flush=True)


if __name__ == "__main__":
    main()
