"""Propose value rules for a field from its name and dtype, and drop each one that a batch breaks."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import markers
from ..base.errors import ContractError
from ..batch.rules import Rules
from ..batch.tree import parse_one
from .outlines import ARRAYS, Outline, Path

# A sign that has held so far proves nothing of a reward, so these rules go by name as well.
_LOG_PROBS = re.compile(r"log_?p(robs?|s)?(_|$)", re.IGNORECASE)
_TOKENS = re.compile(r"(^|_)(ids|tokens|sequences|responses|prompts)$", re.IGNORECASE)
_GROUP_IDS = re.compile(r"(^|_)(uids?|group|group_ids?|prompt_ids?)$", re.IGNORECASE)
_ARGUMENTS = {
    **dict.fromkeys(
        [("Finite", ""), ("Mask", ""), ("Mask", "side"), ("Mask", "within"), ("Positions", "of")], str
    ),
    **dict.fromkeys([("Within", "low"), ("Within", "high"), ("Groups", "size")], int),
}


class Guess(NamedTuple):
    """A rule as a record can hold it: the name of its class, and at most one argument."""

    rule: str
    keyword: str = ""
    value: str | int = ""

    @classmethod
    def from_json(cls, rule: str, keyword: str, value: str | int) -> Guess:
        if _ARGUMENTS.get((rule, keyword)) is not type(value):
            raise ValueError("this is no rule")
        return cls(rule, keyword, value)


def _is_mask(path: Path, field: Outline) -> bool:
    is_named = "mask" in path[-1].lower()
    return field.type in ARRAYS and bool(field.shape) and (is_named or field.dtype in ("bool", "bool_"))


def propose(path: Path, value: Any, fields: Mapping[Path, Outline], rows: int | None) -> frozenset[Guess]:
    """The rules worth trying on a field that is seen for the first time."""
    name, field, guesses = path[-1], fields[path], []
    if not field.shape or rows not in (None, field.shape[0]):
        return frozenset()
    is_float, is_integer = "float" in field.dtype, "int" in field.dtype
    masks = [
        other[-1]
        for other, each in fields.items()
        if other != path and other[:-1] == path[:-1] and each.shape == field.shape and _is_mask(other, each)
    ]
    if _is_mask(path, field):
        guesses.append(Guess("Mask"))
        if len(field.shape) == 2:
            guesses += [Guess("Mask", "side", side) for side in ("left", "right", "both")]
            guesses += [Guess("Mask", "within", mask) for mask in masks]
    elif field.type in ARRAYS and is_float:
        guesses += [Guess("Finite"), *[Guess("Within", "high", 0)] * bool(_LOG_PROBS.search(name))]
    elif field.type in ARRAYS and is_integer and len(field.shape) > 1:
        if "position" in name.lower():
            guesses += [Guess("Positions", "of", mask) for mask in masks]
        elif _TOKENS.search(name):
            guesses.append(Guess("Within", "low", 0))
    elif _GROUP_IDS.search(name) and len(field.shape) == 1 and len(value):
        ids = value.tolist() if field.type in ARRAYS else value
        if type(ids[0]) in (int, str) and (size := ids.count(ids[0])) > 1:
            guesses.append(Guess("Groups", "size", size))
    return frozenset(guesses)


Guesses = Mapping[Path, frozenset[Guess]]


def surviving(guesses: Guesses, values: Mapping[Path, Any]) -> dict[Path, frozenset[Guess]]:
    """The guesses that these values obey. Most calls break none, and cost one check."""
    if _obeys({path: each for path, each in guesses.items() if each}, values):
        return dict(guesses)
    return {
        path: frozenset(guess for guess in each if _obeys({path: frozenset([guess])}, values))
        for path, each in guesses.items()
    }


def _obeys(guesses: Guesses, values: Mapping[Path, Any]) -> bool:
    if not guesses:
        return True
    names, rules = _as_rules(tuple(guesses.items()))
    batch = {name: values.get(path) for path, name in names.items()}
    try:
        parse_one(batch, rules)
    except ContractError:
        return False
    return all(value is not None for value in batch.values())


@functools.lru_cache(maxsize=256)
def _as_rules(guesses: tuple[tuple[Path, frozenset[Guess]], ...]) -> tuple[dict[Path, str], Rules]:
    """Also a name for each field that they need: its own key may hold the dots and stars of a pattern."""
    names: dict[Path, str] = {}

    def name(path: Path) -> str:
        return names.setdefault(path, f"f{len(names)}")

    def build(path: Path, guess: Guess) -> Any:
        value = name((*path[:-1], str(guess.value))) if guess.keyword in ("within", "of") else guess.value
        return getattr(markers, guess.rule)(**{guess.keyword: value} if guess.keyword else {})

    return names, Rules(fields={name(path): [build(path, g) for g in sorted(each)] for path, each in guesses})
