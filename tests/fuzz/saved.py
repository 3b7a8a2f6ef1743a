"""Damaged saved models, which must all be refused; and ones whose manifest is wrong though their checksum is right.

The latter are loaded and looked into, but not run: like any program, a file that is made to lie can do anything.
"""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

from support.small_models import perceptron

import treadle as td
from fuzz.mutation import mutated_bytes, mutated_json, showing
from treadle.runtime.artifact import write_artifacts

_MUTANTS = 50


@cache
def _model():
    return td.compile(perceptron(rows=2, width=8, layers=2)[0])


def _outcome(path):
    try:
        model = td.load(path)
    except (td.ModelError, td.TargetError):
        return "refused"
    repr((model, model.inputs, model.outputs, model.targets, [(k.name, k.ops, k.nodes) for k in model.kernels]))
    return "loaded"


def check(seed):
    random = Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        _model().save(whole := Path(folder, "whole"))
        data, artifact, path = whole.read_bytes(), td.load(whole)._artifact, Path(folder, "mutant")
        for _ in range(_MUTANTS):
            path.unlink(missing_ok=True)
            path.write_bytes(mutant := mutated_bytes(random, data))
            assert mutant == data or _outcome(path) == "refused", "damage went unnoticed"
            yield "damage found"
            manifest = mutated_json(random, artifact.manifest)
            path.unlink()
            with path.open("w+b") as file:
                write_artifacts(file, [replace(artifact, manifest=manifest)])
            with showing({key: value for key, value in manifest.items() if value != artifact.manifest[key]}):
                yield _outcome(path)
