"""Operators that are defined by other nodes: a model's own functions, and those in ONNX's schemas."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.containers import Container
from treadle.frontend.onnx.ordering import subgraphs
from treadle.ir.expr import static
from treadle.ir.graph import Value

OLDEST_OPSET, NEWEST_OPSET = 7, 29
DEFAULT_DOMAINS = ("", "ai.onnx")


def default_opset(imports: Iterable[OperatorSetIdProto]) -> int | None:
    """The version of the default domain, if that is imported."""
    version = max((each.version for each in imports if each.domain in DEFAULT_DOMAINS), default=None)
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if version is not None and not 1 <= version <= newest:
        raise opset_refusal(version)
    return version


def opset_refusal(version: int) -> UnsupportedError:
    return UnsupportedError(
        f"the model uses opset {version}, but only {OLDEST_OPSET} to "
        f"{min(NEWEST_OPSET, onnx.defs.onnx_opset_version())} are supported; "
        "export it again, or convert it with onnx.version_converter"
    )


def _body_versions(schema: onnx.defs.OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


@cache
def has_standard_body(op_type: str, opset: int) -> bool:
    return onnx.defs.has(op_type, opset) and bool(_body_versions(onnx.defs.get_schema(op_type, opset)))


def standard_body(node: NodeProto, opset: int, inputs: Sequence[Value | None]) -> FunctionProto:
    """The function by which ONNX defines a node on these inputs, with the schema's defaults as its own."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    if not (versions := _body_versions(schema)):
        raise UnsupportedError("this operator is not supported")
    version = max((each for each in versions if each <= opset), default=min(versions))
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.type]
    try:
        if schema.has_context_dependent_function:  # type: ignore[attr-defined]
            types = [_type_of(value).SerializeToString() for value in inputs]
            build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
            serialized = build(version, node.SerializeToString(), types)
        else:
            serialized = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    except (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError) as error:
        raise ModelError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    function = FunctionProto.FromString(serialized)
    if not function.node:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    function.attribute_proto.extend(defaults)
    return function


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(dt.to_numpy(value.dtype))
    if isinstance(value, Container):
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    return onnx.helper.make_tensor_type_proto(code, list(map(static, value.shape)))


def instantiated(function: FunctionProto, call: NodeProto) -> list[NodeProto]:
    """A function's nodes, with the attributes of a call in place of the references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = [NodeProto() for _ in function.node]
    for copy, node in zip(nodes, function.node):
        copy.CopyFrom(node)
        _resolve_references(copy, given)
    return nodes


def _resolve_references(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    for graph in subgraphs(node):
        for inner in graph.node:
            _resolve_references(inner, given)
    for position, attribute in reversed(list(enumerate(node.attribute))):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[position]
