"""One Python file: its bytes, its text and its syntax tree."""

from __future__ import annotations

import ast
import io
import os
import re
import sys
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 400
_CHUNK = 2**16
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, or past what Python itself can parse"

Positioned = ast.expr | ast.stmt | ast.keyword


class SourceError(Exception):
    """A file can't be read, parsed or rewritten. The message is the cause."""


def read(path: Path | str) -> bytes:
    """The file's bytes, or enough of them to tell that it is past the size limit."""
    try:
        # Without a file object, since a search reads every file of the project.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            data = b""
            while len(data) <= MAX_BYTES and (more := os.read(descriptor, _CHUNK)):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        raise SourceError(f"can't be read: {error.strerror}") from None


@contextmanager
def room_to_recurse() -> Iterator[None]:
    """Let recursive visitors reach the bottom of any tree that is within the depth limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 1000 + 12 * MAX_DEPTH))
    try:
        yield
    except RecursionError:
        raise SourceError(TOO_DEEP) from None
    finally:
        sys.setrecursionlimit(limit)


class Source:
    """`text` has "\\n" line ends and no BOM. Lines count from 1 and columns, in characters, from 0."""

    def __init__(self, path: Path, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise SourceError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        self.path = path
        self.data = data
        self.encoding, self.text = _decode(data)
        self._parsed_text, self.tree = _parse(self.text)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def comments(self) -> dict[int, str]:
        tokens = tokenize.generate_tokens(io.StringIO(self._parsed_text).readline)
        return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}

    def start(self, node: Positioned) -> tuple[int, int]:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: Positioned) -> tuple[int, int]:
        return self._position(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def first_line(self, node: Positioned) -> tuple[int, int, int]:
        """The line on which it starts, and the columns that it takes up there."""
        (line, start), (last, end) = self.start(node), self.end(node)
        return line, start, end if last == line else len(self.lines[line - 1].rstrip())

    def code(self, node: ast.expr) -> str:
        """The expression on one line, spelled as the author did if it already fits on one."""
        (line, start), (last, end) = self.start(node), self.end(node)
        return self.lines[line - 1][start:end] if line == last else self.spell(node)

    def spell(self, node: ast.expr) -> str:
        """Code for any expression, even a made-up one, in the quotes that the file prefers."""
        code = ast.unparse(node)
        plain = '"' not in code and "\\" not in code
        return code.replace("'", '"') if plain and self.text.count('"') >= self.text.count("'") else code

    def operand(self, node: ast.expr) -> str:
        """As `code`, in parentheses if it would otherwise bind too loosely."""
        tight = ast.Name | ast.Attribute | ast.Subscript | ast.Call
        return self.code(node) if isinstance(node, tight) else f"({self.code(node)})"

    @cached_property
    def _parsed_lines(self) -> list[str]:
        return self.lines if self._parsed_text is self.text else self._parsed_text.split("\n")

    def _position(self, line: int, utf8_offset: int) -> tuple[int, int]:
        return line, len(self._parsed_lines[line - 1].encode()[:utf8_offset].decode())


def _decode(data: bytes) -> tuple[str, str]:
    if b"\r" in data:
        data = re.sub(rb"\r\n?", b"\n", data)
    try:
        # Python allows any bytes in the comments around a coding line; `detect_encoding` wants UTF-8.
        head = (line.decode(errors="replace").encode() for line in io.BytesIO(data))
        encoding, _ = tokenize.detect_encoding(head.__next__)
        return encoding, data.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"can't be decoded ({error}); save it as UTF-8 or add a coding line") from None


def _parse(text: str) -> tuple[str, ast.Module]:
    try:
        return text, _parse_quietly(text)
    except SyntaxError as error:
        if "too many" in error.msg:
            raise SourceError(f"{TOO_DEEP} (line {error.lineno}: {error.msg})") from None
        where = f" at line {error.lineno}" if error.lineno else ""
        failure = SourceError(f"syntax error{where}: {error.msg}")

    if _nesting_bound(text) > MAX_DEPTH:
        raise SourceError(TOO_DEEP)

    from .newer_syntax import in_older_syntax

    older = in_older_syntax(text)
    if older is None:
        raise failure
    try:
        return older, _parse_quietly(older)
    except SyntaxError:
        raise failure from None


def _nesting_bound(text: str) -> int:
    """An estimate from tokens alone: libcst's native parser has no guard against running out of stack."""
    chains, deepest = [0], 0
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NEWLINE or token.string == ",":
                chains[-1] = 0
            elif token.string in ("(", "[", "{"):
                chains[-1] += 1
                chains.append(0)
            elif token.string in (")", "]", "}"):
                chains = chains[:-1] or [0]
            elif token.type == tokenize.OP or token.string in ("not", "and", "or", "if", "lambda", "await"):
                chains[-1] += 1
            deepest = max(deepest, sum(chains))
            if deepest > MAX_DEPTH:
                break
    return deepest


def _parse_quietly(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid escapes and the like are the user's own business
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise SourceError(TOO_DEEP) from None
    except ValueError as error:
        raise SourceError(f"not Python source: {error}") from None
