"""Small libcst constructions that follow the layout of the code around them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import libcst as cst

from .edits import KEPT, AddItems, ChangeArguments, DropFilters, Import

_ATOMS = (cst.Name, cst.Attribute, cst.Subscript, cst.Call, cst.List, cst.ListComp, cst.Dict)


class _Substitute(cst.CSTTransformer):
    def __init__(self, kept: cst.BaseExpression | None) -> None:
        self.kept = kept

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        if self.kept is None or original_node.value != KEPT:
            return updated_node
        return (
            self.kept
            if self.kept.lpar
            else self.kept.with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar)
        )


def statements(code: str, kept: cst.BaseExpression | None = None) -> list[Any]:
    """Parsed so that they take on the indentation of the file that they join."""
    return list(cst.parse_module(code + "\n").visit(_Substitute(kept)).body)


def replace(
    old: cst.BaseExpression, code: str, kept: cst.BaseExpression | None, hugs: bool
) -> cst.BaseExpression:
    if kept is old:
        kept = old.with_changes(lpar=(), rpar=()) if isinstance(old, _ATOMS) and _fits_a_line(old) else old
    new = cst.parse_expression(code).visit(_Substitute(kept))
    assert isinstance(new, cst.BaseExpression)
    if (
        isinstance(old, cst.Tuple)
        or not old.lpar
        or (isinstance(new, _ATOMS) and _fits_a_line(new) and not hugs)
    ):
        return new
    return new.with_changes(lpar=old.lpar, rpar=old.rpar)


def reshape(node: Any, edit: ChangeArguments | AddItems | DropFilters) -> Any:
    if isinstance(edit, DropFilters):
        return node.with_changes(for_in=node.for_in.with_changes(ifs=()))
    if isinstance(edit, AddItems):
        items = cst.ensure_type(cst.parse_expression("{" + ", ".join(edit.items) + "}"), cst.Dict).elements
        gap, comment = _take_comment(node.rbrace.whitespace_before)
        elements = _extend(node.elements, node.elements, items, node.lbrace.whitespace_after, comment)
        return node.with_changes(elements=elements, rbrace=node.rbrace.with_changes(whitespace_before=gap))
    added = cst.ensure_type(cst.parse_expression(f"f({', '.join(edit.add)})"), cst.Call).args
    limit = len(node.args) if edit.positional is None else edit.positional
    kept = [
        argument
        for index, argument in enumerate(node.args)
        if (argument.keyword.value not in edit.drop if argument.keyword else index < limit)
    ]
    original, comment = list(node.args), None
    if kept and added and kept[-1] is original[-1] and isinstance(comma := kept[-1].comma, cst.Comma):
        gap, comment = _take_comment(comma.whitespace_after)
        kept[-1] = original[-1] = kept[-1].with_changes(comma=comma.with_changes(whitespace_after=gap))
    return node.with_changes(args=_extend(original, kept, added, node.whitespace_before_args, comment))


def inline_splats(before: cst.Dict, after: cst.Dict) -> cst.Dict:
    """Where an edit has left `**{"k": v}`, write `"k": v`."""
    elements = list(after.elements)
    for index, (old, new) in enumerate(zip(before.elements, after.elements, strict=False)):
        edited = isinstance(old.value, cst.IfExp) and isinstance(new, cst.StarredDictElement)
        if edited and isinstance(new.value, cst.Dict) and len(new.value.elements) == 1:
            elements[index] = new.value.elements[0].with_changes(comma=new.comma)
    return after.with_changes(elements=elements)


def _take_comment(gap: Any) -> tuple[Any, cst.TrailingWhitespace | None]:
    """Part a line break from the comment before it, which belongs to the item on that line."""
    if isinstance(gap, cst.ParenthesizedWhitespace) and gap.first_line.comment:
        return gap.with_changes(first_line=cst.TrailingWhitespace()), gap.first_line
    return gap, None


def spread(call: cst.Call, indent: str) -> cst.Call:
    """Give each argument a line of its own."""
    inside, closing = (
        cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace(each))
        for each in (indent, "")
    )
    gaps = [*[inside] * (len(call.args) - 1), closing]
    arguments = [
        each.with_changes(comma=cst.Comma(whitespace_after=gap))
        for each, gap in zip(call.args, gaps, strict=True)
    ]
    return call.with_changes(whitespace_before_args=inside, args=arguments)


def add_imports(module: cst.Module, imports: Sequence[Import]) -> cst.Module:
    """Below the imports that open the file; above them, if from the standard library."""
    for wanted in imports:
        body: list[Any] = list(module.body)
        start = end = int(module.get_docstring() is not None)
        while end < len(body) and _is_import(body[end]):
            end += 1
            if "__future__" in module.code_for_node(body[end - 1].body[0]):
                start = end
        place = start if wanted.module in sys.stdlib_module_names else end
        gap = [cst.EmptyLine(indent=False)]
        line = cst.parse_statement(wanted.code).with_changes(leading_lines=gap if 0 < place == start else ())
        if place == end and not any(each.comment is None for each in body[place].leading_lines[:1]):
            blank_lines = gap * (2 if isinstance(body[place], cst.FunctionDef | cst.ClassDef) else 1)
            # libcst counts a comment above the first statement as the file's header.
            attached = _attached_comments(module.header) if place == 0 else []
            leading = [*blank_lines, *attached, *body[place].leading_lines]
            body[place] = body[place].with_changes(leading_lines=leading)
            module = module.with_changes(header=module.header[: len(module.header) - len(attached)])
        module = module.with_changes(body=[*body[:place], line, *body[place:]])
    return module


def _attached_comments(header: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    attached: list[cst.EmptyLine] = []
    for line in reversed(header):
        if line.comment is None or line.comment.value.startswith("#!") or "coding" in line.comment.value:
            break
        attached.insert(0, line)
    return attached


def _is_import(statement: cst.CSTNode) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and all(
        "Import" in type(small).__name__ for small in statement.body
    )


def _fits_a_line(node: cst.BaseExpression) -> bool:
    return "\n" not in cst.Module([]).code_for_node(node.with_changes(lpar=(), rpar=()))


def _extend(
    original: Sequence[Any],
    kept: Sequence[Any],
    added: Sequence[Any],
    opening: Any,
    comment: cst.TrailingWhitespace | None,
) -> list[Any]:
    """Join items as the original ones were joined: on one line, or on a line each."""
    items = [*kept, *added]
    if not (original and items):
        return items
    last = original[-1]
    first_gap = getattr(original[0].comma, "whitespace_after", None)
    one_each = isinstance(opening, cst.ParenthesizedWhitespace) and (
        len(original) == 1 or isinstance(first_gap, cst.ParenthesizedWhitespace)
    )
    gap: Any = cst.SimpleWhitespace(" ")
    if one_each:
        gap = opening.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
    closing = {"comma": last.comma}
    if isinstance(last, cst.Arg):
        closing["whitespace_after_arg"] = last.whitespace_after_arg
    for index, item in enumerate(items[:-1]):
        if item is last or index >= len(kept):
            own = gap.with_changes(first_line=comment) if one_each and comment and item is last else gap
            items[index] = item.with_changes(comma=cst.Comma(whitespace_after=own))
            if isinstance(item, cst.Arg):
                items[index] = items[index].with_changes(whitespace_after_arg=cst.SimpleWhitespace(""))
    items[-1] = items[-1].with_changes(**closing)
    return items
