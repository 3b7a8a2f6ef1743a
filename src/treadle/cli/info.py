"""`treadle info`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle import driver
from treadle.cli.loading import is_saved
from treadle.cli.terminal import print_json, print_table, printable
from treadle.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from onnx import NodeProto, ValueInfoProto


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file, or a saved model")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def info(options: Namespace) -> None:
    """List a model's inputs, outputs and operators, and what is not supported, without compiling it."""
    facts = (_of_saved if is_saved(options.model) else _of_onnx)(options.model)
    if options.json:
        print_json(facts)
        return
    tensors = ((side, each) for side in ("input", "output") for each in facts[f"{side}s"])
    print_table([(side, each["name"], each["dtype"] + _shape_text(each["shape"])) for side, each in tensors])
    print()
    print_table([(f"{count:,}", name) for name, count in facts["operators"].items()])
    print()
    print(*map(printable, (facts["unsupported"] or "Everything in it is supported.").splitlines()), sep="\n")


def _shape_text(shape: list[Any] | None) -> str:
    return "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _facts(inputs: Iterable[Any], outputs: Iterable[Any], operators: Iterable[str], why: str | None) -> dict[str, Any]:
    counts = dict(Counter(operators).most_common())
    return {"inputs": list(inputs), "outputs": list(outputs), "operators": counts, "unsupported": why}


def _of_saved(path: Path) -> dict[str, Any]:
    model = driver.load(path)
    inputs, outputs = (
        ({"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in side) for side in (model.inputs, model.outputs)
    )
    return _facts(inputs, outputs, (name for kernel in model.kernels for name in kernel.ops), None)


def _of_onnx(path: Path) -> dict[str, Any]:
    """Importing it finds the attributes and types that are refused, as well as the operators."""
    from treadle.frontend.onnx.files import ModelFile  # it loads onnx, which the other commands can do without
    from treadle.frontend.onnx.importer import from_onnx

    file, why = ModelFile(path), None
    try:
        from_onnx(file)
    except (InputError, UnsupportedError) as error:
        why = str(error)
    graph = file.proto.graph
    return _facts(map(_described, file.inputs), map(_described, graph.output), _operators(graph.node), why)


def _described(info: ValueInfoProto) -> dict[str, Any]:
    """A type that is no tensor's is given as its kind, such as "sequence". What is not declared is None."""
    from onnx import TensorProto

    kind, tensor = info.type.WhichOneof("value") or "undefined", info.type.tensor_type
    is_known = kind == "tensor_type" and tensor.elem_type in TensorProto.DataType.values()
    dtype = TensorProto.DataType.Name(tensor.elem_type).lower() if is_known else kind.removesuffix("_type")
    sizes = [dim.dim_value if dim.HasField("dim_value") else str(dim.dim_param) or None for dim in tensor.shape.dim]
    dtype = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    return {"name": str(info.name), "dtype": dtype, "shape": sizes if tensor.HasField("shape") else None}


def _operators(nodes: Iterable[NodeProto]) -> Iterator[str]:
    from treadle.frontend.onnx.functions import DEFAULT_DOMAINS
    from treadle.frontend.onnx.ordering import subgraphs

    for node in nodes:
        yield str(node.op_type) if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        for graph in subgraphs(node):
            yield from _operators(graph.node)
