"""`treadle show`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from treadle.cli.loading import load, require_source
from treadle.cli.terminal import print_code, print_json, print_table, printable
from treadle.errors import InputError
from treadle.explore.stages import STAGES, facts_of, language_of
from treadle.passes.recording import PassRecord, record_passes

if TYPE_CHECKING:
    from treadle.driver import Model
    from treadle.driver.kernels import Kernel

SHOWN_NAMES = 3
_COMMENT_MARKS = {"llvm": ";", "c": "//", "cuda": "//"}


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--kernel", metavar="NAME", help="only this kernel")
    parser.add_argument(
        "--stage",
        choices=("graph", "passes", *STAGES),
        help="what to print (default: a list, or with --kernel its func)",
    )


def show(options: Namespace) -> None:
    """List a model's kernels, or print one stage of their compilation."""
    stage = options.stage or (None if options.kernel is None else "func")
    if stage == "graph" and options.kernel is not None:
        raise InputError("the graph is the whole model's; leave out --kernel, or choose another --stage")
    if stage == "passes":
        _print_passes(_record(options), options.json)
        return
    model, _ = load(options)
    kernels = list(model.kernels) if options.kernel is None else [model.kernels[options.kernel]]
    if options.json and stage == "graph":
        print_json({"graph": model.mod["main"].script()})
    elif options.json:
        texts = [{stage: STAGES[stage](kernel)} if stage else {} for kernel in kernels]
        print_json({"kernels": [text | facts_of(kernel) for kernel, text in zip(kernels, texts)]})
    elif stage == "graph":
        print_code(model.mod["main"].script(), "python")
    elif stage is None:
        _print_list(kernels)
    else:
        _print_stage(model, kernels, stage, titled=options.kernel is None)


def print_warnings(kernels: Iterable[Kernel]) -> None:
    for kernel in kernels:
        for warning in kernel.warnings:
            print(printable(f"warning: in {kernel.name}, {warning}"))


def _print_list(kernels: Sequence[Kernel]) -> None:
    def some(names: Sequence[str]) -> str:
        return ", ".join(names[:SHOWN_NAMES]) + (f" and {len(names) - SHOWN_NAMES} more" if names[SHOWN_NAMES:] else "")

    rows = ((kernel.name, kernel.origin, kernel.rule or "", some(kernel.ops), some(kernel.nodes)) for kernel in kernels)
    print_table([("kernel", "schedule", "rule", "operators", "nodes"), *rows])
    print_warnings(kernels)


def _print_stage(model: Model, kernels: Iterable[Kernel], stage: str, titled: bool) -> None:
    language = language_of(stage, model.target)
    for kernel in kernels:
        title = f"{_COMMENT_MARKS.get(language, '#')} {printable(kernel.name)}\n" if titled else ""
        print_code(title + STAGES[stage](kernel), language)


def _record(options: Namespace) -> list[PassRecord]:
    """The model's graph passes, or the steps that lower one kernel."""
    if options.kernel is None:
        require_source(options.model, "showing the graph passes")
        with record_passes() as passes:
            load(options)
    else:
        kernel = load(options)[0].kernels[options.kernel]
        with record_passes() as passes:
            _ = kernel.lowered
    return passes


def _print_passes(passes: Sequence[PassRecord], as_json: bool) -> None:
    diffs = [record.diff() for record in passes]
    if as_json:
        print_json({"passes": [{"name": p.name, "seconds": p.seconds, "diff": d} for p, d in zip(passes, diffs)]})
        return
    rows = [("pass", "ms", "lines")]
    for record, diff in zip(passes, diffs):
        marks = [line[:1] for line in diff.split("\n")[2:]]
        changes = f"+{marks.count('+')} -{marks.count('-')}" if diff else "unchanged"
        rows.append((record.name, f"{record.seconds * 1e3:.1f}", changes))
    print_table(rows)
    for diff in filter(None, diffs):
        print()
        print_code(diff, "diff")
