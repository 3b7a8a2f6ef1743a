"""Whatever sequence of primitives is accepted, the answer stays the same. `support.random_schedules` runs more."""

from collections import Counter

from support.random_schedules import PRIMITIVES, check_sequence


def test_accepted_steps_keep_the_answer():
    tried, accepted = Counter(), Counter()
    for seed in range(100):
        check_sequence(seed, tried, accepted, native=seed % 3 == 0)
    # So that refusing everything does not pass. A few primitives fit too seldom to count on in so few sequences.
    assert len([name for name in PRIMITIVES if not accepted[name]]) <= 3, accepted


def test_a_loop_that_versioning_empties():
    check_sequence(64913, Counter(), Counter())
