"""Which operators can be imported, and refusing at once a model that uses others or would grow without bound."""

import pkgutil
from collections.abc import Sequence
from importlib import import_module

from onnx import NodeProto

from treadle.errors import ModelError, UnsupportedError
from treadle.frontend import onnx as package
from treadle.frontend.missing import missing_operators
from treadle.frontend.onnx.custom import definition_of
from treadle.frontend.onnx.files import ModelFile
from treadle.frontend.onnx.functions import DEFAULT_DOMAINS, default_opset, has_standard_body
from treadle.frontend.onnx.node import CONVERTERS, extension_of
from treadle.frontend.onnx.ordering import label, subgraphs

DEEPEST_NESTING, MOST_NODES = 32, 1_000_000


def load_converters() -> None:
    """Each module of converters registers its own when it is imported."""
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)


def require_supported(model: ModelFile, nodes: Sequence[NodeProto], opset: int | None) -> None:
    load_converters()
    missing: dict[str, list[str]] = {}
    function_sizes: dict[tuple[str, str, str, int], int] = {}

    def size(node: NodeProto, opset: int | None, depth: int) -> int:
        """How many nodes it stands for."""
        if depth > DEEPEST_NESTING:
            raise ModelError(
                f"at node {label(node)!r}, functions and subgraphs nest more than {DEEPEST_NESTING} deep, "
                "or a function calls itself"
            )
        count = 1 + sum(size(inner, opset, depth + 1) for graph in subgraphs(node) for inner in graph.node)
        if definition_of(node.domain, node.op_type):
            return count
        if function := model.function(node):
            if (key := (node.domain, node.op_type, node.overload, depth)) not in function_sizes:
                opset = default_opset(function.opset_import) or opset
                function_sizes[key] = sum(size(inner, opset, depth + 1) for inner in function.node)
            return count + function_sizes[key]
        if extension_of(node):
            return count
        if node.domain not in DEFAULT_DOMAINS:
            missing.setdefault(f"{node.domain}.{node.op_type}", []).append(label(node))
        elif opset is None:
            raise ModelError("the model does not say which opset of ONNX it uses")
        elif node.op_type not in CONVERTERS and not has_standard_body(str(node.op_type), opset):
            missing.setdefault(str(node.op_type), []).append(label(node))
        return count

    if (total := sum(size(node, opset, 0) for node in nodes)) > MOST_NODES:
        raise UnsupportedError(f"with its functions expanded the model has {total} nodes; the limit is {MOST_NODES}")
    if missing:
        advice = "Define them with register_onnx_op, or compile the part before them by naming its tensors in outputs."
        if any(name.startswith("com.microsoft.nchwc.") for name in missing):
            advice = "ONNX Runtime laid this file out for one CPU. Use the original, or save it at ORT_ENABLE_EXTENDED."
        raise missing_operators(missing, advice)
