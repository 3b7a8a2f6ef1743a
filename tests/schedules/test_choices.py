"""A kernel's choices by name."""

import numpy as np
import pytest
from support.onnx_models import expected, written

import treadle as td
from treadle import schedules

RNG = np.random.default_rng(0)
ATTENTION = "t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"
MODELS = {
    "gemm": ((50, 200), (50, 72), "p = MatMul(x, w) y = Relu(p)", (200, 72)),
    "window": ((1, 24, 15, 15), (1, 24, 13, 13), "y = Conv<group=24>(x, w)", (24, 1, 3, 3)),
    "winograd": ((1, 64, 28, 28), (1, 64, 26, 26), "y = Conv(x, w)", (64, 64, 3, 3)),
    "attention": ((3, 70, 16), (3, 70, 16), ATTENTION, (1,)),
    "rows": ((9, 700), (9, 700), "y = Softmax(x)", (1,)),
    "elementwise": ((33, 300), (33, 300), "y = Tanh(x)", (1,)),
}


def compiled(rule):
    """The model, its kernel that has this rule, and a function that checks a model's answer."""
    shape, result, body, weight = MODELS[rule]
    text = f"(float{list(shape)} x) => (float{list(result)} y) {{ {body} }}"
    source, x = written(text, w=RNG.standard_normal(weight, "float32")), RNG.standard_normal(shape, "float32")
    model, (want,) = td.compile(source), expected(source, {"x": x})

    def check(changed):
        np.testing.assert_allclose(changed(x), want, atol=1e-5 * np.abs(want).max())

    return model, next(kernel for kernel in model.kernels if kernel.rule == rule), check


@pytest.mark.slow
@pytest.mark.parametrize("rule", MODELS)
def test_every_option_works(rule):
    model, kernel, check = compiled(rule)
    traces = set()
    for name, choice in kernel.choices.items():
        assert choice.value == choice.options[0]
        for option in choice.options[1:]:
            changed = model.with_choices(kernel.name, {name: option})
            check(changed)
            assert changed.kernels[kernel.name].choices[name].value == option
            traces.add(str(changed.kernels[kernel.name].trace))
    assert traces - {str(kernel.trace)}


def test_choices_add_up_and_survive_saving(tmp_path):
    model, kernel, check = compiled("gemm")
    tile = kernel.choices["tile"].options[-1]
    model.with_choices(kernel.name, {"tile": list(tile)}).save(tmp_path / "gemm.treadle")
    changed = td.load(tmp_path / "gemm.treadle").with_choices(kernel.name, {"unroll": 2})
    check(changed)
    values = {name: choice.value for name, choice in changed.kernels[0].choices.items()}
    assert (values["tile"], values["unroll"]) == (tile, 2) and kernel.choices["unroll"].value == 4
    sch = td.Schedule(kernel.func)
    schedules.apply(sch, constants=[1], choices={"tile": tile, "unroll": 2})
    assert td.structural_equal(sch.mod["main"], changed.kernels[0].scheduled)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"unrol": 2}, "no choice named 'unrol'; the choices are .*unroll"),
        ({"unroll": 3}, "3 is not an option of 'unroll'; the options are 4, 1, 2, 8"),
        ({"tile": {}}, "is not an option of 'tile'"),
        (["unroll"], "choices are values by name"),
    ],
)
def test_a_wrong_choice_is_refused_and_changes_nothing(choices, message):
    model, kernel, _ = compiled("gemm")
    with pytest.raises(td.ScheduleError, match=message):
        model.with_choices(kernel.name, choices)
    with pytest.raises(td.ScheduleError, match=message):
        schedules.apply(sch := td.Schedule(kernel.func), choices=choices)
    assert sch.mod["main"] is kernel.func


def test_a_schedule_by_hand_has_no_choices():
    model, kernel, _ = compiled("gemm")
    with pytest.raises(td.ScheduleError, match="has a hand schedule"):
        model.with_kernel(kernel.name, kernel.scheduled).with_choices(kernel.name, {"unroll": 2})
