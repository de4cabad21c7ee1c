"""Make edits with libcst, and give back bytes in which every untouched line is as it was."""

from __future__ import annotations

import codecs
import difflib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from . import cst_edits
from .edits import AddElse, Edit, Import, Insert, NodeEdit, Replace, ReplaceStatement, Unwrap
from .source import Source, SourceError

_Position = tuple[int, int]
_NARROWEST_MARGIN, _WIDEST_MARGIN = 100, 120


def rewrite(source: Source, edits: Iterable[Edit]) -> bytes:
    """The file's new bytes. An edit that is asked for twice is made once."""
    unique = list({(type(edit), edit): edit for edit in edits}.values())
    text = source.text.rstrip(" \t\f\n") + "\n"  # libcst drops some blank lines at the end
    try:
        module = cst.parse_module(text)
        editor = _Editor(source, module, [edit for edit in unique if not isinstance(edit, Import)])
        edited = MetadataWrapper(module, unsafe_skip_copy=True).visit(editor)
        edited = cst_edits.add_imports(edited, sorted(edit for edit in unique if isinstance(edit, Import)))
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise SourceError(f"libcst can't rewrite it: {str(error).splitlines()[0]}") from None
    if left := [line for (line, _), waiting in editor.pending.items() if waiting]:
        raise SourceError(f"the fix at line {min(left)} can't be placed")
    if module.code.count("\n") != text.count("\n"):
        raise SourceError("libcst does not print it back line for line")
    return _merge(source, module.code, edited.code)


def _merge(source: Source, before: str, after: str) -> bytes:
    """Carry the lines that changed between two printings of the tree over to the original bytes."""
    bom = codecs.BOM_UTF8 if source.encoding == "utf-8-sig" else b""
    encoding = "utf-8" if bom else source.encoding
    original = source.data.removeprefix(bom).splitlines(keepends=True)
    newline = _ending(original[0]) or b"\n"
    unterminated = not _ending(original[-1])
    if unterminated:
        original[-1] += newline
    old, new = before.split("\n")[:-1], after.split("\n")[:-1]
    merged: list[bytes] = []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if tag == "equal":
            merged += original[start:end]
        else:
            ending = _ending(original[min(start, len(original) - 1)])
            merged += [line.encode(encoding, "backslashreplace") + ending for line in new[new_start:new_end]]
    merged += original[len(old) :]
    if unterminated:
        merged[-1] = merged[-1].rstrip(b"\r\n")
    return bom + b"".join(merged)


def _ending(line: bytes) -> bytes:
    return line[len(line.rstrip(b"\r\n")) :]


class _Editor(cst.CSTTransformer):
    """Finds the libcst twin of each `ast` node by its position."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, source: Source, module: cst.Module, edits: Sequence[NodeEdit]) -> None:
        self.source = source
        self.module = module
        self.pending: dict[_Position, list[NodeEdit]] = defaultdict(list)
        """The edits not yet made, by where their node starts."""
        for edit in edits:
            self.pending[source.start(edit.node)].append(edit)
        self.lines = sorted(line for line, _ in self.pending)
        self.margin = min(max(_NARROWEST_MARGIN, *map(len, source.lines)), _WIDEST_MARGIN)
        self.expressions: dict[tuple[_Position, _Position], cst.BaseExpression] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return not isinstance(node, cst.IndentedBlock) or self.is_edited(node)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, cst.BaseExpression):
            return self.edit_expression(original_node, updated_node)
        if isinstance(original_node, cst.If):
            for edit in self.take(original_node, AddElse):
                body = cst.IndentedBlock(cst_edits.statements(edit.code))
                updated_node = updated_node.with_changes(orelse=cst.Else(body))
        elif isinstance(original_node, cst.SimpleStatementSuite) and self.edits_statements(original_node):
            body = cst.IndentedBlock(self.edit_line(original_node, updated_node))
            return body.with_changes(body=_keep_comments(original_node, list(body.body)))
        elif isinstance(original_node, cst.IndentedBlock | cst.Module) and self.is_edited(original_node):
            return self.edit_block(original_node, updated_node)
        return updated_node

    def span(self, node: cst.CSTNode) -> tuple[_Position, _Position]:
        first = last = node
        # `ast` counts the parentheses of these two as part of them.
        if isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar:
            first, last = node.lpar[-1], node.rpar[0]
        start = self.get_metadata(PositionProvider, first).start
        end = self.get_metadata(PositionProvider, last).end
        return (start.line, start.column), (end.line, end.column)

    def is_edited(self, node: cst.CSTNode) -> bool:
        (first, _), (last, _) = self.span(node)
        if isinstance(node, cst.IndentedBlock) and (decorators := getattr(node.body[0], "decorators", ())):
            first = self.span(decorators[0])[0][0]
        return bisect_left(self.lines, first) < bisect_right(self.lines, last)

    def take(self, statement: cst.CSTNode, *kinds: type) -> list[Any]:
        waiting = self.pending.get(self.span(statement)[0], [])
        taken = [edit for edit in waiting if isinstance(edit, kinds)]
        waiting[:] = [edit for edit in waiting if not isinstance(edit, kinds)]
        return taken

    def kept(self, edit: Replace | ReplaceStatement) -> cst.BaseExpression | None:
        if edit.keep is None:
            return None
        return self.expressions[self.source.start(edit.keep), self.source.end(edit.keep)]

    def edit_expression(
        self, original: cst.BaseExpression, updated: cst.BaseExpression
    ) -> cst.BaseExpression:
        span = self.span(original)
        if isinstance(original, cst.Dict) and isinstance(updated, cst.Dict):
            updated = cst_edits.inline_splats(original, updated)
        self.expressions[span] = updated
        for edit in list(self.pending.get(span[0], ())):
            if isinstance(edit, ReplaceStatement | Insert | AddElse | Unwrap):
                continue
            if self.source.end(edit.node) == span[1]:
                self.pending[span[0]].remove(edit)
                if isinstance(edit, Replace):
                    updated = cst_edits.replace(updated, edit.code, self.kept(edit), self.hugs(original))
                else:
                    updated = self.within_margin(original, cst_edits.reshape(updated, edit))
                self.expressions[span] = updated
        return updated

    def within_margin(self, original: cst.BaseExpression, updated: cst.BaseExpression) -> cst.BaseExpression:
        """Spread a call that has grown past the width that the file keeps to."""
        (line, start), (last, end) = self.span(original)
        own = self.source.lines[line - 1]
        width = start + len(self.module.code_for_node(updated)) + len(own[end:].partition("#")[0].rstrip())
        if isinstance(updated, cst.Call) and updated.args and line == last and width > self.margin:
            return cst_edits.spread(updated, self.module.default_indent)
        return updated

    def hugs(self, node: cst.BaseExpression) -> bool:
        """Whether its parentheses are all that parts it from a keyword, as in `return(x)`."""
        line, column = self.span(node.lpar[0] if node.lpar else node)[0]
        return self.source.lines[line - 1][:column][-1:].isalpha()

    def edits_statements(self, line: cst.SimpleStatementLine | cst.SimpleStatementSuite) -> bool:
        edits = (edit for small in line.body for edit in self.pending.get(self.span(small)[0], ()))
        return any(isinstance(edit, ReplaceStatement | Insert) for edit in edits)

    def edit_line(self, original: Any, updated: Any) -> list[Any]:
        """One line for each statement of `a; b`, so that others can go between them."""
        result: list[Any] = []
        for old, new in zip(original.body, updated.body, strict=True):
            line = cst.SimpleStatementLine([new.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])
            own: list[Any] = [line]
            for edit in self.take(old, ReplaceStatement):
                own = cst_edits.statements(edit.code, self.kept(edit))
            if old is original.body[-1] and own and isinstance(own[-1], cst.SimpleStatementLine):
                own[-1] = own[-1].with_changes(trailing_whitespace=updated.trailing_whitespace)
            result += self.inserted(old) + own
        return result

    def edit_compound(self, original: Any, updated: Any) -> list[Any]:
        own = [updated.with_changes(leading_lines=())]
        for edit in self.take(original, ReplaceStatement, Unwrap):
            if isinstance(edit, ReplaceStatement):
                own = cst_edits.statements(edit.code, self.kept(edit))
            elif isinstance(suite := updated.body, cst.SimpleStatementSuite):
                own = [cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)]
            else:
                own = list(suite.body)
        return self.inserted(original) + own

    def inserted(self, original: cst.CSTNode) -> list[Any]:
        return [line for edit in self.take(original, Insert) for line in cst_edits.statements(edit.code)]

    def edit_block(self, original: Any, updated: Any) -> Any:
        body: list[Any] = []
        orphans: list[cst.EmptyLine] = []
        for old, new in zip(original.body, updated.body, strict=True):
            simple = isinstance(old, cst.SimpleStatementLine)
            below: list[cst.EmptyLine] = []
            if not self.is_edited(old):
                result = [new]
            elif simple and not self.edits_statements(old):
                result = _keep_comments(old, [new])
            else:
                edited = self.edit_line(old, new) if simple else self.edit_compound(old, new)
                above, below = _without_lost_footer(old, edited)
                result = _keep_comments(above, _lead(edited or [_GAP], old.leading_lines))
                if not edited:
                    orphans += result.pop().leading_lines
            if result:
                # Where a removed statement stood between blank lines, one gap is enough.
                spaced = any(line.comment is None for line in result[0].leading_lines[:1])
                body += _lead(result, [line for line in orphans if line.comment or not spaced])
                orphans = []
            orphans += below
        comments = [line for line in orphans if line.comment]
        return updated.with_changes(body=body, footer=[*comments, *updated.footer])


# Holds the comments of a removed statement until the next one takes them.
_GAP = cst.SimpleStatementLine([cst.Pass()])


def _lead(statements: list[Any], lines: Sequence[cst.EmptyLine]) -> list[Any]:
    first, *rest = statements
    return [first.with_changes(leading_lines=[*lines, *first.leading_lines]), *rest]


def _without_lost_footer(original: Any, statements: list[Any]) -> tuple[Any, list[cst.EmptyLine]]:
    """The comments that ended a block which is gone belong below what is left of it."""
    block = original.body if isinstance(original, cst.If) else None
    footer = [line for line in getattr(block, "footer", ()) if line.comment]
    if not footer or not _comments(footer) - _comments(statements):
        return original, []
    return original.with_changes(body=original.body.with_changes(footer=())), footer


def _keep_comments(original: cst.CSTNode, statements: list[Any]) -> list[Any]:
    """Put above the new statements any comment that went with the code they replace."""
    lost = _comments([original]) - _comments(statements)
    if not lost:
        return statements
    first, *rest = statements or [_GAP]
    order, lines = list(_comments([original])), list(first.leading_lines)
    for comment in lost.elements():
        later = order[order.index(comment) + 1 :]
        place = next(
            (n for n, line in enumerate(lines) if line.comment and line.comment.value in later), len(lines)
        )
        lines.insert(place, cst.EmptyLine(comment=cst.Comment(comment)))
    return [first.with_changes(leading_lines=lines), *rest]


def _comments(nodes: Iterable[cst.CSTNode]) -> Counter[str]:
    class Collector(cst.CSTVisitor):
        def visit_Comment(self, node: cst.Comment) -> None:
            found[node.value] += 1

    found: Counter[str] = Counter()
    for node in nodes:
        node.visit(Collector())
    return found
