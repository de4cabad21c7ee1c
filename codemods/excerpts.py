"""Cut a file down to the functions that mention a word, so that a search parses little else."""

from __future__ import annotations

import re

_STRING_OR_COMMENT = "|".join(
    [
        *(rf"{q * 3}[^{q}\\]*(?:(?:\\.|{q}(?!{q * 2}))[^{q}\\]*)*{q * 3}" for q in "\"'"),
        *(rf"{q}[^{q}\\\n]*(?:\\.[^{q}\\\n]*)*{q}" for q in "\"'"),
        r"#[^\n]*",
    ]
)
# A function goes on over lines that are indented further, blank, a comment, or close a bracket.
_PIECE = re.compile(
    rf"\n(?P<head>(?P<indent>[ \t]*)(?:async )?def \w+)"
    rf"""(?:[^"'#\n\\]+|\n(?=(?P=indent)[ \t]|[ \t\f]*[\n#)\]}}])|\\.|{_STRING_OR_COMMENT})*"""
    rf"|{_STRING_OR_COMMENT}",
    re.DOTALL,
)


def excerpt(text: str, word: str, hollow: str) -> str:
    """The text with `hollow` after the name of every other function, and the rest on the lines where it was.

    Brackets are not counted: a line that stands out to the left within them leaves a syntax error.
    """

    def hollowed(piece: re.Match[str]) -> str:
        if not piece["head"] or word in piece[0]:
            return piece[0]
        return f"\n{piece['head']}{hollow}" + "\n" * (piece[0].count("\n") - 1)

    return _PIECE.sub(hollowed, "\n" + text)[1:]
