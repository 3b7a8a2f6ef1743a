"""From a graph that TorchDynamo has captured to the function that runs in its place."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from treadle.errors import InputError
from treadle.frontend.torch.patches import mark_changed
from treadle.frontend.torch.support import decompositions
from treadle.frontend.torch.whole_operators import keep_whole
from treadle.torch_backend.partition import split
from treadle.torch_backend.segment import IS_FROZEN, Segment

_COMPILE_OPTIONS = ("target", "threads", "precision", "database")


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `treadle.compile`, and "freeze", the promise that the weights do not change.

    Each `mode` of torch's asks for speed, and there is only one way to compile.
    """
    chosen = dict(options or {})
    freeze = chosen.pop("freeze", False)
    if unknown := [name for name in chosen if name not in _COMPILE_OPTIONS]:
        raise InputError(f"there is no option {unknown[0]!r}; the options are freeze, {', '.join(_COMPILE_OPTIONS)}")
    keep_whole(module)
    # AOTAutograd rewrites the graph in functional operators, and itself writes the changes back to the inputs.
    # It skips an input that it is given as its own new value.
    lower = aot_autograd(
        inference_compiler=partial(_compile_forward, options=chosen, freeze=freeze, is_inference=True),
        fw_compiler=partial(_compile_forward, options=chosen, freeze=freeze, is_inference=False),
        bw_compiler=lambda backward, _: _compile(backward, {}, chosen),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(core_aten_decompositions()),
    )
    return lower(module, examples)


def _compile_forward(
    module: fx.GraphModule, _: Any, options: Mapping[str, Any], freeze: bool, is_inference: bool
) -> Callable[..., Any]:
    """Where there will be gradients, a weight that gets one is not frozen, and torch alone changes the inputs."""
    facts: Any = TracingContext.get().fw_metadata
    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices) if freeze else ()
    placeholders = module.graph.find_nodes(op="placeholder")
    for position, node in enumerate(placeholders):
        node.meta[IS_FROZEN] = position in weights and (is_inference or not facts.input_info[position].requires_grad)
    results: Any = module.graph.output_node().args[0]
    changes = {  # the changed inputs' new values are the first results, unless tokens of effects come before them
        placeholders[position]: result
        for position, result in zip(facts.mutated_inp_runtime_indices, results)
        if is_inference and not (facts.tokens or facts.input_info[position].mutates_metadata)
    }
    return _compile(module, changes, options)


def _compile(
    module: fx.GraphModule, changes: Mapping[fx.Node, fx.Node], options: Mapping[str, Any]
) -> Callable[..., Any]:
    mark_changed(module.graph, list(changes))
    return make_boxed_func(split(module, changes, partial(Segment, options=options)))
