"""A hint, compiled into an object that checks values. This is the exact path: `quick` only accepts early."""

from __future__ import annotations

import collections
import itertools
import operator
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, get_origin

import torch

from ..base.errors import ContractError
from ..hints.resolve import Resolved
from ..hints.scope import Array, Lengths
from ..hints.shapes import ArraySpec
from ..ragged import layout
from ..values import MAX_DEPTH, is_lazy, join_path, show
from .context import Context


class Check:
    """`names` are the axis names that the hint's own arrays use. A plain check needs no context."""

    names: frozenset[str] = frozenset()
    is_plain = True

    def __init__(
        self, text: str = "Any", classes: tuple[type, ...] = (object,), parts: Sequence[Check] = ()
    ) -> None:
        self.text = text
        self.classes = classes
        self.parts = parts
        for part in parts:
            self.names |= part.names
            self.is_plain &= part.is_plain

    def fits(self, value: Any) -> bool:
        """Whether the value is of the right kind, at a glance. A union picks its options by this."""
        return isinstance(value, self.classes)

    def uses(self, seen: set[Check]) -> Iterator[tuple[str, bool]]:
        """Each use of a name, and whether it can bind the name. A batch in `seen` is passed over."""
        for part in self.parts:
            yield from part.uses(seen)

    def accepts(self, value: Any) -> bool:
        """The whole verdict of a plain check."""
        return self.fits(value)

    def check(self, value: Any, path: str, at: Context) -> None:
        if not self.fits(value):
            raise self.mismatch(value, path)

    def mismatch(self, value: Any, path: str) -> ContractError:
        return ContractError(self.problem(value), "type", path=path, expected=self.text, found=show(value))

    def problem(self, value: Any) -> str:
        return f"{type(value).__name__} is not {self.text}"


ANYTHING = Check()


def bindable_names(checks: Iterable[Check]) -> frozenset[str]:
    """The names that something may bind. One that only a single expression uses constrains nothing."""
    uses = [use for check in checks for use in check.uses(set())]
    counts = collections.Counter(name for name, _ in uses)
    return frozenset(name for name, binds in uses if binds and counts[name] > 1)


class InstanceCheck(Check):
    accepts = Check.fits  # saves a call for each item of a collection

    def check(self, value: Any, path: str, at: Context) -> None:
        if not (self.fits(value) or (at.in_batch and torch.Tensor in self.classes and is_lazy(value))):
            raise self.mismatch(value, path)


class BeartypeCheck(Check):
    """A hint that is no array, batch or collection. It passes under torch.compile, which cannot trace it."""

    def __init__(self, hint: Any, text: str) -> None:
        from beartype import BeartypeConf
        from beartype.door import is_bearable
        from beartype.roar import BeartypeDecorHintPep585DeprecationWarning

        super().__init__(text)
        self.hint = hint
        self._is_bearable, self._conf = is_bearable, BeartypeConf(is_pep484_tower=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BeartypeDecorHintPep585DeprecationWarning)
            # beartype compiles a hint on first use, and one that it does not support should fail now.
            # A validator is tried inside a list, which None is not, so that it is never called.
            probe: Any = types.GenericAlias(list, hint) if get_origin(hint) is Annotated else hint
            self._is_bearable(None, probe, conf=self._conf)

    def fits(self, value: Any) -> bool:
        return torch.compiler.is_compiling() or bool(self._is_bearable(value, self.hint, conf=self._conf))

    def problem(self, value: Any) -> str:
        return f"{show(value)} is not {self.text}"


class SelfCheck(Check):
    is_plain = False

    def check(self, value: Any, path: str, at: Context) -> None:
        owner = next(iter(at.scope.arguments.values()), value)
        if not isinstance(value, owner if isinstance(owner, type) else type(owner)):
            raise self.mismatch(value, path)


class BrokenCheck(Check):
    """An annotation that could not be read. It fails whatever the value."""

    is_plain = False

    def __init__(self, resolved: Resolved, owner: str) -> None:
        super().__init__()
        self.resolved = resolved
        self.owner = owner

    def check(self, value: Any, path: str, at: Context) -> None:
        raise self.resolved.error(path, self.owner)


class LateCheck(Check):
    """The point where a hint refers to itself."""

    is_plain = False

    def __init__(self, build: Callable[[], Check]) -> None:
        super().__init__()
        self.build = build
        self.built: Check | None = None

    def check(self, value: Any, path: str, at: Context) -> None:
        require_shallow(path, at)
        self.built = self.built or self.build()
        self.built.check(value, path, at)


def require_shallow(path: str, at: Context) -> None:
    if at.depth > MAX_DEPTH:
        raise ContractError(f"is a cycle, or nests more than {MAX_DEPTH} levels deep", "container", path=path)


class ArrayCheck(Check):
    is_plain = False

    def __init__(self, spec: ArraySpec, ragged_dim: int | None = None, is_offsets: bool = False) -> None:
        super().__init__(spec.text)
        self.spec = spec
        self.ragged_dim = ragged_dim
        self.is_offsets = is_offsets
        self.names = spec.names

    def uses(self, seen: set[Check]) -> Iterator[tuple[str, bool]]:
        # A plain name needs no second use, and nor does the one that counts the rows of offsets.
        yield from (
            (name, True) for name in 2 * [*(self.names if self.is_offsets else self.spec.plain_names)]
        )
        yield from ((name, bool(each.slope)) for each in self.spec.expressions for name in each.names)

    def fits(self, value: Any) -> bool:
        if not self.spec.allows_type(value):
            return False
        is_jagged = layout.is_jagged(value)
        stored = layout.stored_values(value) if is_jagged else value
        if self.ragged_dim is not None and not (is_jagged and layout.tagged_dim(value) == self._dim(value)):
            return False
        return self.spec.allows_dtype(stored.dtype) and (
            self.spec.variadic_at is not None or getattr(stored, "ndim", 0) + is_jagged == len(self.spec.axes)
        )

    def check(self, value: Any, path: str, at: Context) -> None:
        if not (self.spec.allows_type(value) or (at.in_batch and is_lazy(value) and value.shape is not None)):
            raise self.mismatch(value, path)
        if self.ragged_dim is None and not layout.is_jagged(value):
            if isinstance(value, torch.Tensor) and value.is_nested:
                raise layout.not_jagged(value, path)
            at.scope.match(Array(self.spec, value.dtype, value.shape, path), is_offsets=self.is_offsets)
        elif torch.compiler.is_compiling() or not layout.is_jagged(value):
            shape = layout.inspect_shape(value, dim=self._dim(value), path=path)
            at.scope.match(Array(self.spec, layout.stored_values(value).dtype, shape, path))
        else:
            at.run.defer(layout.offsets_tensors(value), lambda: self._check_jagged(value, path, at))

    def _dim(self, value: Any) -> Any:
        return layout.counted_forward(value, self.ragged_dim)

    def _check_jagged(self, value: torch.Tensor, path: str, at: Context) -> None:
        shape = Lengths.into_shape(*layout.inspect(value, dim=self._dim(value), path=path))
        at.scope.match(Array(self.spec, layout.stored_values(value).dtype, shape, path))


class UnionCheck(Check):
    def __init__(self, options: list[Check]) -> None:
        super().__init__(" | ".join(option.text for option in options), parts=options)
        self.substantial = [option for option in options if option.text != "None"]

    def fits(self, value: Any) -> bool:
        return any(option.fits(value) for option in self.parts)

    def accepts(self, value: Any) -> bool:
        return any(option.accepts(value) for option in self.parts)

    def check(self, value: Any, path: str, at: Context) -> None:
        if value is None and len(self.substantial) < len(self.parts):
            return
        candidates = self.substantial
        if len(candidates) > 1 and not is_lazy(value):
            candidates = [option for option in candidates if option.fits(value)]
        if not candidates:
            raise self.mismatch(value, path)
        closest = None
        for option in candidates[:-1]:
            if (fault := self._fault(option, value, path, at)) is None:
                return
            closest = _closer(closest, fault)
        try:
            candidates[-1].check(value, path, at)
        except ContractError as error:
            if _closer(closest, error) is error:
                raise
            raise _closer(closest, error) from None

    def problem(self, value: Any) -> str:
        return f"{show(value)} fits none of its types"

    @staticmethod
    def _fault(option: Check, value: Any, path: str, at: Context) -> ContractError | None:
        """Try an option. If it fails, the names that it bound are free again."""
        run = at.run
        run.flush()
        saved = [(scope, dict(scope.bound), list(scope.expressions)) for scope in run.scopes]
        claimed = len(run.ruled)
        try:
            option.check(value, path, at)
            run.flush()
            if not at.in_tree and len(run.ruled) > claimed:
                run.judge([claim for claim in run.claims(claimed) if claim.is_ready()], run.flush)
            at.scope.evaluate_ready(after=len(saved[run.scopes.index(at.scope)][2]))
        except ContractError as error:
            run.scopes, run.offsets, run.waiting = run.scopes[: len(saved)], [], []
            run.ruled = run.ruled[:claimed]
            for scope, bound, expressions in saved:
                scope.bound, scope.expressions = bound, expressions
            return error.with_traceback(None)  # its frames would keep the caller's values in a cycle
        return None


def _closer(earlier: ContractError | None, later: ContractError) -> ContractError:
    """The fault of the option that was more likely meant."""
    return earlier if earlier and _nearness(earlier) > _nearness(later) else later


def _nearness(fault: ContractError) -> int:
    """Another's tag says that an option was not meant, and a broken rule that all else fitted."""
    if fault.kind == "type" and str(fault.expected).startswith("Literal["):
        return 0
    return {"absent": 1, "value": 3}.get(fault.kind, 2)


class ItemsCheck(Check):
    """A list, set or other collection, every item of it. An iterator is left unconsumed."""

    def accepts(self, value: Any) -> bool:
        if not isinstance(value, self.classes):
            return False
        items: Any = value
        [check] = self.parts
        if check is ANYTHING or not (type(value) is list or isinstance(value, Collection)):
            return True
        if isinstance(check, InstanceCheck) and not torch.compiler.is_compiling():
            is_exact = operator.countOf(map(type, items), check.classes[0]) == len(items)  # this is quicker
            return is_exact or all(map(isinstance, items, itertools.repeat(check.classes)))
        return all(check.accepts(item) for item in items)

    def check(self, value: Any, path: str, at: Context) -> None:
        super().check(value, path, at)
        if isinstance(value, Collection) and not (self.is_plain and self.accepts(value)):
            inside = at.inside()
            for index, item in enumerate(value):
                self.parts[0].check(item, f"{path}[{index}]", inside)


class MappingCheck(Check):
    """Its parts are the checks of the keys and of the values."""

    def accepts(self, value: Any) -> bool:
        keys, values = self.parts
        return self.fits(value) and all(keys.accepts(k) and values.accepts(v) for k, v in value.items())

    def check(self, value: Mapping[Any, Any], path: str, at: Context) -> None:
        super().check(value, path, at)
        (keys, values), inside = self.parts, at.inside(is_mapping=True)
        for key, item in value.items():
            keys.check(key, join_path(path, key) + " (the key)", inside)
            values.check(item, join_path(path, key), inside)


class TupleCheck(Check):
    """The part at `repeated`, if any, stands for any number of items."""

    repeated: int | None = None

    def _checks(self, value: Any) -> Sequence[Check]:
        if (at := self.repeated) is None:
            return self.parts
        return [
            *self.parts[:at],
            *[self.parts[at]] * (len(value) - len(self.parts) + 1),
            *self.parts[at + 1 :],
        ]

    def fits(self, value: Any) -> bool:
        return isinstance(value, tuple) and len(value) == len(self._checks(value))

    def accepts(self, value: Any) -> bool:
        return self.fits(value) and all(
            check.accepts(item) for check, item in zip(self._checks(value), value, strict=True)
        )

    def check(self, value: Any, path: str, at: Context) -> None:
        super().check(value, path, at)
        inside, checks = at.inside(), self._checks(value)
        for index, item in enumerate(value):
            checks[index].check(item, f"{path}[{index}]", inside)


class AllCheck(Check):
    """Several checks of one value, as `Annotated` may ask for."""

    def fits(self, value: Any) -> bool:
        return self.parts[0].fits(value)

    def accepts(self, value: Any) -> bool:
        return all(check.accepts(value) for check in self.parts)

    def check(self, value: Any, path: str, at: Context) -> None:
        for check in self.parts:
            check.check(value, path, at)
