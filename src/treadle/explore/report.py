"""The explorer's page: what a compiled model gives it as data, inside the files of `page/`."""

from __future__ import annotations

import base64
import difflib
import hashlib
import html
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from treadle.driver.kernels import Kernel
from treadle.driver.model import Model
from treadle.driver.progress import Progress, no_progress
from treadle.errors import TargetError, UnsupportedError
from treadle.explore.dataflow import dataflow_graph
from treadle.explore.roofline import measure_roof
from treadle.explore.stages import STAGES, facts_of, language_of
from treadle.explore.stepping import take_steps
from treadle.explore.text import visible

_SHOWN_STAGES = ("func", "trace", "scheduled", "tree", "lowered", "source")
_SCRIPTS = ("elements.js", "code.js", "graph.js", "profile.js", "kernel.js", "main.js")


def render_page(model: Model, feeds: Mapping[str, np.ndarray], title: str, progress: Progress = no_progress) -> str:
    """HTML that needs no other file. Its policy lets only its own script run, and lets nothing be fetched."""
    page = files("treadle.explore") / "page"
    script = "".join((page / name).read_text("utf-8") for name in _SCRIPTS)
    data = json.dumps(_describe(model, feeds, title, progress), separators=(",", ":"), allow_nan=False)
    return Template((page / "page.html").read_text("utf-8")).substitute(
        title=html.escape(visible(title)),
        style=(page / "style.css").read_text("utf-8"),
        data=data.replace("<", "\\u003c"),  # so that no text in it can end its element
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _describe(model: Model, feeds: Mapping[str, np.ndarray], title: str, progress: Progress) -> dict[str, Any]:
    progress("profiling", 0, 1)
    timing = _timing(model, feeds)
    firsts = {kernel.unit: kernel for kernel in reversed(model.kernels)}
    units: list[dict[str, Any]] = []
    for kernel in firsts.values():
        progress("replaying kernels", len(units), len(firsts))
        units.append(_unit(model, kernel))
    numbers = {name: number for number, name in enumerate(firsts)}
    return timing | {
        "title": title,
        "target": model.target.kind,
        "threads": model.threads,
        "inputs": [f"{name} {array.dtype.name}{list(array.shape)}" for name, array in feeds.items()],
        "graph": [asdict(node) for node in dataflow_graph(model).nodes],
        "kernels": [facts_of(k) | {"unit": numbers[k.unit]} for k in model.kernels],
        "units": units,
    }


def _timing(model: Model, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A model that cannot run here, such as one for another device, still has its graph and its stages."""
    timing: dict[str, Any] = {"profile": None, "roof": None, "note": None}
    try:
        profile = model.profile(feeds)
        timing["profile"] = [{"seconds": row.seconds, "flops": row.flops, "bytes": row.bytes} for row in profile]
        roof = measure_roof(model.target, model.threads)
    except (TargetError, UnsupportedError) as error:
        return timing | {"note": str(error)}
    for entry, row in zip(timing["profile"], profile):
        entry |= {"least": roof.least_seconds(row.flops, row.bytes), "limit": roof.limit(row.flops, row.bytes)}
    return timing | {"roof": asdict(roof)}


def _unit(model: Model, kernel: Kernel) -> dict[str, Any]:
    """`edits` has, for each step of the trace, the runs of lines that it replaces: a start, an end and new lines."""
    stages = {
        name: {"text": STAGES[name](kernel), "language": language_of(name, model.target)} for name in _SHOWN_STAGES
    }
    lines, edits = stages["func"]["text"].split("\n"), []
    for taken in take_steps(kernel.apply_trace, kernel.func):
        after = lines if taken.after is taken.before else taken.after["main"].script().split("\n")
        edits.append(_edits(lines, after))
        lines = after
    return {"stages": stages, "steps": kernel.trace.as_python(), "edits": edits}


def _edits(before: list[str], after: list[str]) -> list[tuple[int, int, list[str]]]:
    if before is after:
        return []
    runs = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [(start, end, after[first:last]) for tag, start, end, first, last in runs if tag != "equal"]
