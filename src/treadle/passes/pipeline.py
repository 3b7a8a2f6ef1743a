"""The graph passes, in the order in which they run."""

from collections.abc import Callable
from functools import partial

from treadle.errors import InputError, within_the_stack
from treadle.ir.dead_code import eliminate_dead_code
from treadle.ir.graph import Graph
from treadle.ir.module import Module
from treadle.passes.control_flow import transform_with_regions
from treadle.passes.fusion.device_fusion import fuse_where
from treadle.passes.fusion.legalization import fuse_and_legalize
from treadle.passes.layout.channels_last import choose_layout, keep_channels_first
from treadle.passes.layout.reshape_sinking import sink_reshapes
from treadle.passes.layout.sibling_matmuls import merge_sibling_products
from treadle.passes.layout.symbolic_rows import flatten_symbolic_rows
from treadle.passes.quantization.bfloat16 import round_operands
from treadle.passes.quantization.dot_operands import fit_narrow_products
from treadle.passes.quantization.integer_contractions import use_integer_products
from treadle.passes.recording import run_pass
from treadle.passes.simplify.batch_norm_folding import fold_batch_norms
from treadle.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from treadle.passes.simplify.constant_folding import fold_constants
from treadle.passes.simplify.identities import simplify_graph
from treadle.passes.simplify.reciprocals import multiply_by_reciprocals
from treadle.passes.simplify.reshape_checks import require_reshape_counts
from treadle.passes.winograd import use_winograd
from treadle.platform.linux import default_float_mode
from treadle.schedules.registry import is_customized
from treadle.target import Target, as_target
from treadle.target.devices import device_of
from treadle.target.precision import require_precision

GRAPH_PASSES = (
    eliminate_dead_code,
    require_reshape_counts,
    use_integer_products,  # while the weights are still integers
    fold_constants,
    simplify_graph,
    eliminate_common_subexpressions,
    fold_batch_norms,
    choose_layout,
    simplify_graph,  # folds the permutes of constants that layout made, and turns those of unit axes into views
    flatten_symbolic_rows,
    sink_reshapes,
    eliminate_common_subexpressions,  # an input that two products read is permuted or flattened once
    merge_sibling_products,
    multiply_by_reciprocals,
)


def get_pipeline(target: Target | str = "cpu", precision: str = "float32") -> Callable[[Module], Module]:
    """The function that optimises a module's graphs and turns their operators into kernels, not yet scheduled.

    A kernel that the graph calls already is never fused or changed, so a second run changes nothing.
    """
    resolved = as_target(target)
    require_precision(precision)
    return partial(_run, resolved, precision)


@within_the_stack()
@default_float_mode()
def _run(target: Target, precision: str, mod: Module) -> Module:
    if not isinstance(mod, Module):
        raise InputError(f"a pipeline takes a Module, such as from_onnx gives, not a {type(mod).__name__}")
    device = device_of(target)
    has_dots = target.kind == "cpu" and "sse2" in target.features and not is_customized(target)
    for transform in GRAPH_PASSES:
        if transform is use_integer_products and not has_dots:
            continue
        if transform is choose_layout and device.layout == "NCHW":
            transform = keep_channels_first
        mod = run_pass(transform.__name__, partial(_on_graphs, transform), mod)
    if precision == "bfloat16":
        mod = run_pass("round_operands", partial(_on_graphs, round_operands), mod)
    elif target.kind in ("cpu", "c") and target.fast_products and not is_customized(target):
        mod = run_pass("use_winograd", partial(_on_graphs, partial(use_winograd, target=target)), mod)
    if has_dots:
        mod = run_pass("fit_narrow_products", partial(_on_graphs, partial(fit_narrow_products, target=target)), mod)
    return run_pass("fuse_and_legalize", partial(fuse_and_legalize, grouping=partial(fuse_where, device.fuse)), mod)


def _on_graphs(transform: Callable[[Graph], Graph], mod: Module) -> Module:
    functions = {
        name: transform_with_regions(transform, func) if isinstance(func, Graph) else func
        for name, func in mod.functions.items()
    }
    return Module(functions, mod.attrs)
