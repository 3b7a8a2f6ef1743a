"""Long statements are broken into lines that mean the same."""

import ast
import time

import pytest

import treadle as td
from treadle.ir.equality import structural_digest
from treadle.ir.printer import print_script
from treadle.ir.printer.wrapping import WIDTH, wrap_lines

NAMES = [f"name_{number}" for number in range(40)]
LIST, SUM = ", ".join(NAMES), " + ".join(NAMES)


def kernel(value):
    return td.parse(f'@T.prim_func\ndef f(A: T.Buffer((99,), "float32"), i: T.int64):\n    A[0] = {value}')


def widest(text):
    return max(map(len, text.split("\n")))


def test_the_layout():
    text = """\
@T.prim_func
def f(A: T.Buffer((99,), "float32"), i: T.int64):
    A[0] = (
        A[10] * A[11] + A[12] * A[13] + A[14] * A[15] + A[16] * A[17] + A[18] * A[19] + A[20] * A[21] + A[22] * A[23]
        + A[24] * A[25] - T.max(
            A[26] * A[27] + A[28] * A[29] + A[30] * A[31] + A[32] * A[33] + A[34] * A[35] + A[36] * A[37]
                + A[38] * A[39],
            A[40]
        ) + A[41]
    )"""
    assert td.parse(text).script() == text


@pytest.mark.parametrize(
    "statement",
    [
        f"A[{SUM}] = {SUM}",
        f"x: T.int64 = -({SUM}) // 2",
        f"{LIST} = {LIST}",
        f"for {LIST} in T.grid({LIST}):",
        f"if not ({SUM} < 3) and {SUM} == 4 or x:",
        f"while {SUM} >= 1 << 2:",
        f'assert {SUM} != 0, ("it is {{}}", {SUM})',
        f'assert {SUM} > 0, "{"word " * 20}"',
        f"def f({': T.handle, '.join(NAMES)}) -> R.Tuple({LIST}):",
        f"T.reads(A[{SUM}:{SUM}], B[()])",
        f'T.func_attr({{"a": ({LIST}), "b": {{"c": ({SUM},)}}}})',
        f"x = (part := {SUM}) * (part_1 := T.max({LIST})) * part",
        f"return ({LIST})",
    ],
    ids=lambda statement: statement[:12],
)
def test_each_kind_of_statement_fits_and_keeps_its_tree(statement):
    text, body = "\n".join(wrap_lines([statement])), " pass" if statement.endswith(":") else ""
    assert widest(text) <= WIDTH
    assert ast.dump(ast.parse(text + body)) == ast.dump(ast.parse(statement + body))


@pytest.mark.parametrize("piece", ["a, b + (c ", "] # = ", "\"' \\", "it's, ", '", ', "\n^é, "])
def test_strings_stay_whole(piece):
    func = kernel("A[1]").with_attrs({"first": piece * 40, "second": (piece, piece * 9) * 9})
    assert td.parse(func.script()).attrs == func.attrs


@pytest.mark.parametrize("level", ["T.max({}, A[1])", "T.exp({})", "A[1] - ({})"])
def test_the_deepest_expressions_still_parse(level):
    value = "A[i] + A[2]"
    for _ in range(196):
        value = level.format(value)
    func = kernel(f"{value} + A[3]")
    assert widest(func.script()) <= WIDTH
    assert td.structural_equal(td.parse(func.script()), func)


def test_no_bracket_is_added_at_pythons_limit():
    statement = f"x = {'f(' * 200}y{')' * 200} + z"
    assert ast.dump(ast.parse("\n".join(wrap_lines([statement])))) == ast.dump(ast.parse(statement))


def test_time_and_size_are_linear():
    def seconds(scale, repeat):
        statement = f"x = {'f(y + ' * 15 * scale}{', '.join([SUM] * 100 * scale)}{')' * 15 * scale}"
        start = time.process_time()
        for _ in range(repeat):
            assert len("\n".join(wrap_lines([statement]))) < 4 * len(statement)
        return time.process_time() - start

    assert any(seconds(10, repeat=1) < 4 * seconds(1, repeat=10) for _ in range(3))  # the collector may spoil one


def test_carets_span_a_broken_statement():
    func = kernel(" + ".join(f"A[{index}]" for index in range(60)))
    *lines, carets = print_script(func, underline=func.body[0]).split("\n")
    assert lines[-1] == "    )" and carets == "    ".ljust(max(map(len, lines[2:])), "^")


def test_the_carets_of_a_deeply_indented_statement_are_not_broken():
    assert list(wrap_lines([" " * 150 + "x = y", " " * 150 + "^" * 5]))[1] == " " * 150 + "^" * 5


def test_what_is_stored_or_hashed_is_not_wrapped():
    value = " + ".join(f"A[{index}]" for index in range(60))
    assert kernel(value).script(wrap=False).endswith(f"\n    A[0] = {value}")
    assert structural_digest(kernel(value)) == "4e4ba4a7662d47df48f3b93382f816233d39546a4cd2c5fbdbfbadba90504a90"
