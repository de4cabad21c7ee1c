"""A jaxtyping annotation, parsed once from its public attributes."""

from __future__ import annotations

import ast
import builtins
import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from ..values import dtype_name

_TORCH_DTYPES = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))
# Names, or patterns for them. None allows any.
DtypeNames = tuple[str | re.Pattern[str], ...] | None


class Expression:
    """An axis such as `n+1`, or `{size}` for the value of an argument."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            tree = ast.parse(text, mode="eval")
        except SyntaxError:
            raise ValueError(f"the axis {text!r} is not an expression") from None
        rewriter, is_linear = _NamesToLookups(), _is_linear(tree.body)
        body = ast.unparse(rewriter.visit(tree))
        self.names = tuple(rewriter.sizes)
        self.uses_arguments = rewriter.uses_arguments
        # A function, since torch.compile cannot trace eval.
        self.evaluate: Callable[[Mapping[str, Any], Mapping[str, Any]], Any]
        self.evaluate = eval(f"lambda sizes, arguments: {body}", {})
        # Where it is `slope * name + offset`, its size binds the name. The slope is 0 for any other.
        self.slope = self.offset = 0
        if len(self.names) == 1 and not self.uses_arguments and is_linear:
            self.offset = self.evaluate({self.names[0]: 0}, {})
            self.slope = self.evaluate({self.names[0]: 1}, {}) - self.offset


def _is_linear(node: ast.expr) -> bool:
    if not isinstance(node, ast.BinOp):
        return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)
    sides = node.left, node.right
    is_scaled = isinstance(node.op, ast.Mult) and any(isinstance(side, ast.Constant) for side in sides)
    return (is_scaled or isinstance(node.op, (ast.Add, ast.Sub))) and all(map(_is_linear, sides))


class _NamesToLookups(ast.NodeTransformer):
    def __init__(self) -> None:
        self.sizes: dict[str, None] = {}
        self.uses_arguments = self.in_braces = False

    def visit_Set(self, node: ast.Set) -> Any:
        self.uses_arguments = self.in_braces = True
        inner = self.visit(node.elts[0])
        self.in_braces = False
        return inner

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and hasattr(builtins, node.func.id):
            node.args = [self.visit(argument) for argument in node.args]
            return node
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        if not self.in_braces:
            self.sizes[node.id] = None
        return ast.parse(f"{'arguments' if self.in_braces else 'sizes'}[{node.id!r}]", mode="eval").body


class Axis(NamedTuple):
    """`value` is a size, a name (with a leading `*` for many axes), an Expression, or None for any."""

    kind: Literal["any", "fixed", "named", "expression"]
    value: Any
    broadcasts: bool = False


class ArraySpec:
    """The array type, dtypes and axes that an annotation allows."""

    def __init__(self, annotation: Any) -> None:
        self.array_type: Any = annotation.array_type
        self.dtypes = tuple(annotation.dtypes) if isinstance(annotation.dtypes, (tuple, list)) else None
        self.torch_dtypes = _torch_dtypes(self.dtypes)
        type_name = getattr(self.array_type, "__name__", "Any")
        self.dtype_text = annotation.dtype.__name__
        self.text = f"{self.dtype_text}[{type_name}, {annotation.dim_str.strip()!r}]"
        parsed = [_parse_axis(token) for token in annotation.dim_str.split()]
        self.axes = tuple(axis for axis, _ in parsed)
        self.variadic_at = next((index for index, (_, many) in enumerate(parsed) if many), None)
        self.expressions: list[Expression] = [axis.value for axis in self.axes if axis.kind == "expression"]
        self.plain_names = frozenset(axis.value for axis in self.axes if axis.kind == "named")
        self.names = self.plain_names.union(*(expression.names for expression in self.expressions))

    def allows_dtype(self, dtype: Any) -> bool:
        if isinstance(dtype, torch.dtype):
            return dtype in self.torch_dtypes
        return is_among(dtype, self.dtypes)

    def allows_type(self, value: Any) -> bool:
        if self.array_type is Any:
            return hasattr(value, "shape") and hasattr(value, "dtype")
        return isinstance(value, self.array_type)


def is_among(dtype: Any, names: DtypeNames) -> bool:
    if names is None:
        return True
    name = dtype_name(dtype)
    return any(each.match(name) if isinstance(each, re.Pattern) else each == name for each in names)


@functools.lru_cache(maxsize=64)
def _torch_dtypes(names: DtypeNames) -> frozenset[torch.dtype]:
    return frozenset(dtype for dtype in _TORCH_DTYPES if is_among(dtype, names))


def is_array_annotation(hint: Any) -> bool:
    # Whoever wrote such an annotation has imported jaxtyping already.
    base = getattr(sys.modules.get("jaxtyping"), "AbstractArray", None)
    return base is not None and hint is not base and isinstance(hint, type(base))


def _parse_axis(token: str) -> tuple[Axis, bool]:
    """An axis, and whether it stands for many. jaxtyping has rejected malformed ones."""
    if token == "...":
        return Axis("any", None), True
    flags = ""
    while token:
        if token[0] in "#*_?":
            flags, token = flags + token[0], token[1:]
        elif token.count("=") == 1:
            token = token.partition("=")[2]  # `rows=4` only documents the axis
        else:
            break
    if "?" in flags:
        raise ValueError(f"the axis '?{token}' has a meaning only inside a jaxtyping PyTree")
    many, broadcasts = "*" in flags, "#" in flags
    if "_" in flags:
        return Axis("any", None), many
    if not token or token.isidentifier():
        return Axis("named", "*" + token if many else token, broadcasts), many
    if re.fullmatch(r"[+-]?\d[\d_]*", token):
        return Axis("fixed", int(token), broadcasts), False
    return Axis("expression", Expression(token), broadcasts), False
