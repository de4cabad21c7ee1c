"""Respell syntax that is newer than the running Python, keeping every line and column in place.

The rules then read one kind of tree, and their positions hold for the real file.
"""

from __future__ import annotations

import ast
import itertools
import warnings

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider


def in_older_syntax(text: str) -> str | None:
    """The text as Python 3.10 could read it, or None if it is not Python of any version.

    The caller must bound its nesting first, or libcst may crash the process.
    """
    try:
        module = cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError):
        return None
    respeller = _Respeller(text)
    MetadataWrapper(module, unsafe_skip_copy=True).visit(respeller)
    return "".join(respeller.characters)


class _Respeller(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, text: str) -> None:
        self.text = text
        self.characters = list(text)
        self.line_starts = [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]

    def on_visit(self, node: cst.CSTNode) -> bool:
        # By name, since the oldest supported libcst lacks some of these classes.
        kind = type(node).__name__
        if kind in ("FormattedString", "TemplatedString"):
            self.replace_string(*self.span(node))
            return False
        if isinstance(node, cst.TypeParameters):
            self.blank(self.span(node.lbracket)[0], self.span(node.rbracket)[1])
            return False
        if isinstance(node, cst.TypeAlias):
            start, end = self.span(node)[0], self.span(node.name)[0]
            self.characters[start:end] = "_" * (end - start)
        elif kind in ("LazyImport", "LazyImportFrom"):
            start = self.span(node)[0]
            self.characters[start : start + len("lazy")] = "0  ;"
        elif isinstance(node, cst.ExceptStarHandler):
            self.blank_star(node)
            self.join_exceptions(node.type)
        elif isinstance(node, cst.ExceptHandler):
            self.join_exceptions(node.type)
        elif isinstance(node, cst.Index) and node.star:
            self.blank_star(node)
        elif isinstance(node, cst.Annotation) and isinstance(node.annotation, cst.StarredElement):
            self.blank_star(node.annotation)
        elif isinstance(node, cst.BaseSimpleComp) and isinstance(node.elt, cst.StarredElement):
            self.blank_star(node.elt)
        elif kind == "StarredDictComp":
            star = self.text.index("**", self.span(node)[0])
            self.characters[star : star + 2] = "_:"
        return True

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        where = self.get_metadata(PositionProvider, node)
        start, end = (self.line_starts[point.line - 1] + point.column for point in (where.start, where.end))
        return start, end

    def blank(self, start: int, end: int) -> None:
        """Spaces, with the lines joined by backslashes, which come after every column that matters."""
        self.characters[start:end] = ["\\\n" if each == "\n" else " " for each in self.text[start:end]]

    def blank_star(self, node: cst.CSTNode) -> None:
        self.characters[self.text.index("*", self.span(node)[0])] = " "

    def join_exceptions(self, caught: cst.BaseExpression | None) -> None:
        if isinstance(caught, cst.Tuple) and not caught.lpar:
            for element in caught.elements:
                if isinstance(element.comma, cst.Comma):
                    comma = self.text.index(",", self.span(element.value)[1])
                    self.characters[comma] = " " if element is caught.elements[-1] else "|"

    def replace_string(self, start: int, end: int) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse(self.text[start:end])
        except SyntaxError:
            self.blank(start, end)
            self.characters[start] = "f"
            self.characters[start + 1] = self.characters[end - 1] = '"'
