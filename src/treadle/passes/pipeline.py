"""The graph passes, in the order in which they run."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from treadle.errors import InputError, within_the_stack
from treadle.ir.dead_code import eliminate_dead_code
from treadle.ir.graph import Graph
from treadle.ir.module import Module
from treadle.passes.claims import is_claimed
from treadle.passes.control_flow import transform_with_regions
from treadle.passes.fusion.device_fusion import fuse_where
from treadle.passes.fusion.legalization import fuse_and_legalize
from treadle.passes.layout.channels_last import choose_layout, keep_channels_first
from treadle.passes.layout.copies import simplify_copies
from treadle.passes.layout.reshape_sinking import sink_reshapes
from treadle.passes.layout.sibling_matmuls import merge_sibling_matmuls
from treadle.passes.layout.symbolic_rows import flatten_symbolic_rows
from treadle.passes.quantization.bfloat16 import round_operands
from treadle.passes.quantization.compressed_weights import keep_weights_compressed
from treadle.passes.quantization.dot_operands import fit_to_dot_instructions
from treadle.passes.quantization.float16 import widen_operands
from treadle.passes.quantization.integer_contractions import use_integer_gemms
from treadle.passes.recording import run_pass
from treadle.passes.simplify.batch_norm_folding import fold_batch_norms
from treadle.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from treadle.passes.simplify.constant_folding import fold_constants
from treadle.passes.simplify.identities import simplify_graph
from treadle.passes.simplify.reciprocals import multiply_by_reciprocals
from treadle.passes.simplify.reshape_checks import require_reshape_counts
from treadle.passes.winograd import use_winograd
from treadle.platform.linux import default_float_mode
from treadle.schedules.rules import Rule
from treadle.schedules.table import UserRules
from treadle.target import Target, as_target
from treadle.target.precision import require_precision


def get_pipeline(
    target: Target | str = "cpu", precision: str = "float32", rules: Iterable[Rule] = ()
) -> Callable[[Module], Module]:
    """The function that optimises a module's graphs and turns their operators into kernels, not yet scheduled.

    A kernel that the graph calls already is never fused or changed, so a second run changes nothing. A convolution or
    a matmul that one of `rules` takes, or a registered schedule, does not become Winograd's or an integer one.
    """
    resolved = as_target(target)
    require_precision(precision)
    return partial(_run, resolved, precision, UserRules.of(resolved, rules))


@within_the_stack()
@default_float_mode()
def _run(target: Target, precision: str, users: UserRules, mod: Module) -> Module:
    if not isinstance(mod, Module):
        raise InputError(f"a pipeline takes a Module, such as from_onnx gives, not a {type(mod).__name__}")
    for transform in _graph_passes(target, precision, users):
        mod = run_pass(getattr(transform, "func", transform).__name__, partial(_on_graphs, transform), mod)
    grouping = partial(fuse_where, target.description.fuse)
    return run_pass("fuse_and_legalize", partial(fuse_and_legalize, grouping=grouping), mod)


def _graph_passes(target: Target, precision: str, users: UserRules) -> Iterator[Callable[[Graph], Graph]]:
    lay_out = keep_channels_first if target.description.layout == "NCHW" else choose_layout
    claimed = partial(is_claimed, users, target, lay_out)
    has_dots = target.kind == "cpu" and "sse2" in target.features
    yield eliminate_dead_code
    yield require_reshape_counts
    yield partial(keep_weights_compressed, target=target)
    if has_dots:  # while the weights are still integers
        yield partial(use_integer_gemms, is_claimed=claimed)
    if target.kind == "cpu":
        yield partial(widen_operands, is_claimed=claimed)
    yield fold_constants
    yield simplify_graph
    yield eliminate_common_subexpressions
    yield fold_batch_norms
    yield lay_out
    yield simplify_graph  # folds the permutes of constants that layout made, and turns those of unit axes into views
    yield flatten_symbolic_rows
    yield sink_reshapes
    yield eliminate_common_subexpressions  # an input that two matmuls read is permuted or flattened once
    yield merge_sibling_matmuls
    yield simplify_copies
    yield multiply_by_reciprocals
    if precision == "bfloat16":
        yield round_operands
    elif target.kind in ("cpu", "c") and target.fast_products:
        yield partial(use_winograd, target=target, is_claimed=claimed)
    if has_dots:
        yield partial(fit_to_dot_instructions, target=target, is_claimed=claimed)


def _on_graphs(transform: Callable[[Graph], Graph], mod: Module) -> Module:
    functions = {
        name: transform_with_regions(transform, func) if isinstance(func, Graph) else func
        for name, func in mod.functions.items()
    }
    return Module(functions, mod.attrs)
