"""A whole LLVM module: the functions with their calling convention, and what they refer to."""

from collections.abc import Mapping

from treadle import dtype as dt
from treadle.codegen.llvm import arithmetic
from treadle.codegen.llvm.builder import Value, integer
from treadle.codegen.llvm.statements import CONTEXT, Function
from treadle.errors import UnsupportedError
from treadle.ir.expr import Buffer
from treadle.ir.stmt import PrimFunc
from treadle.runtime.abi import symbol
from treadle.target import Target


class ModuleText:
    """What the functions of one module add to it as they are emitted."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: set[str] = set()
        self.definitions: list[str] = []
        self.called: set[str] = set()
        self._texts: dict[str, Value] = {}

    def text(self, text: str) -> Value:
        """A C string. Every byte that is not plainly a letter, digit or space is escaped."""
        if text not in self._texts:
            data = text.encode(errors="replace") + b"\0"
            escaped = "".join(chr(b) if bytes([b]).isalnum() or b == 32 else f"\\{b:02X}" for b in data)
            name = f"@text.{len(self._texts)}"
            self.definitions.append(f'{name} = private constant [{len(data)} x i8] c"{escaped}"')
            self._texts[text] = Value(name, "ptr")
        return self._texts[text]


def emit_llvm(functions: Mapping[str, PrimFunc], target: Target) -> str:
    """LLVM IR for lowered functions, each `i32 (context, workspace, args)` as `runtime.abi` describes."""
    module = ModuleText(target)
    for name, func in functions.items():
        _define(module, symbol(name), func)
    external = (f"declare i32 @{symbol(name)}(ptr, ptr, ptr)" for name in sorted(module.called - functions.keys()))
    width = f'"prefer-vector-width"="{target.vector_bits}" "min-legal-vector-width"="{target.vector_bits}"'
    parts = [f'target triple = "{target.triple}"', *module.definitions, *sorted(module.declarations), *external]
    return "\n\n".join([*parts, f"attributes #0 = {{ nounwind {width} }}\n"])


def _define(module: ModuleText, name: str, func: PrimFunc) -> None:
    workspace, args = Value("%workspace", "ptr"), Value("%args", "ptr")
    function = Function(module, name, workspace, integer(0))
    for index, param in enumerate((*func.params, *func.implicit_sizes)):
        if isinstance(param, Buffer) or param.dtype == dt.HANDLE:
            value = function.slot(args, index, "ptr")
        elif dt.is_half(param.dtype):
            raise UnsupportedError(f"the scalar parameter {param.name} cannot be {param.dtype}; make it float32")
        else:
            wide = "float64" if param.dtype in dt.FLOATS else dt.INDEX
            value = function.slot(args, index, arithmetic.scalar_type(wide))
            value = value if wide == param.dtype else arithmetic.cast(function.out, value, wide, param.dtype)
        function.exprs.values[param] = value
    function.body(func.body)
    module.definitions.append(function.out.finish(f"define i32 @{name}({CONTEXT}, {workspace}, {args}) #0"))
