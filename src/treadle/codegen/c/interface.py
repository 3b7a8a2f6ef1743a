"""What a C program sees of an exported model: the names, and the header that declares them."""

from __future__ import annotations

from collections.abc import Mapping
from string import Template
from typing import NamedTuple

from treadle.codegen.c.dialect import Dialect
from treadle.codegen.c.names import Names
from treadle.codegen.c.syntax import string
from treadle.runtime.signature import Parameter, Signature

WEIGHTS_FILE = "weights.bin"

_OWN_NAMES = "weights arena arena_bytes layout error results run_graph measure_graph"
_CPLUSPLUS = """
    and catch class compl concept delete explicit export friend mutable namespace new not operator or private protected
    public requires template this throw try typeid typename using virtual xor
"""
_PUBLIC = ("error", "layout", "measure", "arena_bytes", "run", "H", "WEIGHT_BYTES", "OK", "BAD_INPUT", "SMALL_ARENA")

_HEADER = Template("""\
/* A model compiled by Treadle. It allocates nothing and keeps no state, so calls may overlap if their arenas differ.
 *
 * Its tensors are dense and row-major. A bool is a uint8_t, and half precision is its bits in a uint16_t.
$tensors
 */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The size of $weights_file, which is little-endian. */
#define ${NAME}_WEIGHT_BYTES $weight_bytes

enum { ${NAME}_OK, ${NAME}_BAD_INPUT, ${NAME}_SMALL_ARENA };

/* Why a call failed. In the message, {0}, {1} and {2} stand for the values. NULL may be passed for it. */
typedef struct {
    const char *message;
    int64_t values[3];
} ${name}_error;

/* The size of the arena, and the shape of each tensor. */
typedef struct {
    size_t arena_bytes;$shapes
} ${name}_layout;

$measure_head;

/* The bytes of scratch memory that a run needs, or 0 if the sizes are refused. With OpenMP, it depends on the number of
 * threads.$data_note */
$arena_head;

/* `weights` holds $weights_file. It and `arena` are aligned as by malloc, and are fastest aligned to 64 bytes.
 * An output must not overlap any other argument, except that state may be the array that it updates. */
$run_head;

#ifdef __cplusplus
}
#endif

#endif
""")

_DATA_NOTE = """ Tensors whose shapes depend on data take more, from the rest of the arena: a run that finds too little
 * gives ${NAME}_SMALL_ARENA. An output of such a shape is left in the arena, and the run sets a pointer to it."""


class Tensor(NamedTuple):
    """An input or an output, with its identifier, its elements' type, and the identifier of a shape from data."""

    parameter: Parameter
    name: str
    element: str
    shape: str

    def declaration(self) -> str:
        if self.parameter.is_from_data:
            return f"{self.element} **{self.name}, int64_t {self.shape}[{len(self.parameter.shape)}]"
        return f"{'' if self.parameter.is_written else 'const '}{self.element} *{self.name}"


class Interface:
    """The public names start with `name`. `sizes` has the identifier of each symbolic size."""

    def __init__(self, name: str, signature: Signature) -> None:
        self.name, self.signature = name, signature
        public = (f"{name.upper() if word.isupper() else name}_{word}" for word in _PUBLIC)
        self.reserved = frozenset((*public, "heap"))
        names, element = Names(self.reserved | {*_OWN_NAMES.split(), *_CPLUSPLUS.split()}), Dialect().element
        identifiers = [names.bind(object(), parameter.name) for parameter in signature.parameters]
        self.sizes = {size: names.bind(object(), size) for size in signature.implicit}
        self.tensors = [
            Tensor(parameter, own, element(parameter.dtype), names.bind(object(), f"{own}_shape"))
            for parameter, own in zip(signature.parameters, identifiers)
        ]

    def fields(self) -> dict[str, str]:
        """What the templates of the header and of the model's own file share."""
        name, sizes = self.name, [f"int64_t {size}" for size in self.sizes.values()]
        measured = ", ".join([*sizes, f"{name}_layout *layout", f"{name}_error *error"])
        tensors = (tensor.declaration() for tensor in self.tensors)
        run = ",\n    ".join(["const void *weights, void *arena, size_t arena_bytes", *sizes, *tensors])
        return {
            "name": name,
            "NAME": name.upper(),
            "weights_file": WEIGHTS_FILE,
            "sizes": "".join(f"{size}, " for size in self.sizes.values()),
            "measure_head": f"int {name}_measure({measured})",
            "arena_head": f"size_t {name}_arena_bytes({', '.join(sizes) or 'void'})",
            "run_head": f"int {name}_run(\n    {run},\n    {name}_error *error)",
        }

    def header(self, weight_bytes: int) -> str:
        ranked = (t for t in self.tensors if t.parameter.shape and not t.parameter.is_from_data)
        return _HEADER.substitute(
            self.fields(),
            tensors=describe_tensors(self.signature, self.sizes),
            weight_bytes=weight_bytes,
            shapes="".join(f"\n    int64_t {t.name}[{len(t.parameter.shape)}];" for t in ranked),
            data_note=Template(_DATA_NOTE).substitute(self.fields()) if self.signature.blocks else "",
        )


def describe_tensors(signature: Signature, sizes: Mapping[str, str]) -> str:
    """Lines for a header's comment. A symbolic size goes by its identifier in `sizes`, if it has one."""
    lines = []
    for parameter in signature.parameters:
        shape = string(", ".join(sizes.get(size, size) for size in map(str, parameter.shape)))[1:-1]
        role = "output" if parameter.is_written else "input"
        lines.append(f" *   {role} {string(parameter.name)}: {parameter.dtype}[{shape}]")
    for positions in signature.updates:
        source, output = (string(signature.parameters[position].name) for position in positions)
        lines.append(f" * {output} is state: it updates {source}, and is not copied where the two are one array.")
    return "\n".join(lines)
