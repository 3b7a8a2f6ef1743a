"""Whether the elements in a tuple may be overwritten before it is used, so that they must be read where it is made."""

import ast
from collections.abc import Collection, Iterator


def is_used_after_write(tree: ast.AST, target: ast.expr, name: str, buffers: Collection[str]) -> bool:
    """`name` is assigned by the statement of `tree` that has this `target`, and holds elements of the `buffers`."""
    is_written = False
    for statement in _following(tree, target):
        nodes = list(ast.walk(statement))
        writes = any(_may_write(node, buffers) for node in nodes)
        is_written |= writes and not isinstance(statement, ast.Assign | ast.AugAssign)  # those read first
        if is_written and any(isinstance(node, ast.Name) and node.id == name for node in nodes):
            return True
        is_written |= writes
    return False


def _following(tree: ast.AST, target: ast.expr) -> Iterator[ast.stmt]:
    for node in ast.walk(tree):
        for body in (getattr(node, "body", None), getattr(node, "orelse", None)):
            for position, statement in enumerate(body if isinstance(body, list) else ()):
                if isinstance(statement, ast.Assign) and statement.targets[0] is target:
                    yield from body[position + 1 :]  # type: ignore[index]


def _may_write(node: ast.AST, buffers: Collection[str]) -> bool:
    match node:
        case ast.Subscript(ast.Name(buffer), ctx=ast.Store()):
            return buffer in buffers
        case ast.Expr(ast.Call(ast.Name())):  # a macro
            return True
    return False
