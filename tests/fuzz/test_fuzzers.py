"""A few seeds of each fuzzer. `python -m fuzz` runs more."""

from collections import Counter
from importlib import import_module

import pytest

SEEDS = {
    "graphs": (range(1000, 1008), {"right"}),
    "contract": (range(9), {"right", "with Winograd"}),
    "loops": (range(1, 13), {"right", "default parallel", "default vectorize", "distribute"}),
    "attention": (range(9, 17), {"right", "online_softmax", "default skip_masked"}),
    "passes": (range(30), {"right"}),
    "models": (range(1, 8), {"right", "refused"}),
    "scripts": (range(6), {"right", "refused"}),
    "traces": (range(8), {"right", "refused"}),
    "targets": (range(2), {"right", "refused"}),
    "saved": (range(3), {"damage found", "refused"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
def test_only_a_right_answer_or_a_refusal_comes_out(name):
    (seeds, wanted), outcomes = SEEDS[name], Counter()
    for seed in seeds:
        try:
            outcomes.update(import_module(f"fuzz.{name}").check(seed))
        except Exception as error:
            error.add_note(f"To see it again: PYTHONPATH=tests python -m fuzz {name} {seed} {seed} --reduce")
            raise
    assert wanted <= outcomes.keys(), "so that refusing everything does not pass"
