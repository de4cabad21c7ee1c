"""The contract of one function: compiled once, then held against each call."""

from __future__ import annotations

import collections
import collections.abc
import contextlib
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args, get_origin

import torch

from ..base.errors import ContractError
from ..base.modes import Checker, Mode
from ..hints.branches import union_options
from ..hints.records import Declared, as_record, placed
from ..hints.resolve import Resolved, own_annotations, resolve, unpacked
from ..hints.scope import Binding, Scope
from ..markers import Offsets
from ..values.equality import Text
from .checks import ANYTHING, BrokenCheck, Check, InstanceCheck, ItemsCheck, MappingCheck, bindable_names
from .compiler import Compiler
from .context import Context, Run
from .local_names import LocalNames
from .quick import Code, NotQuickError, define
from .value_rules import Declarations

Bound = tuple[Any, ...] | Scope
"""What the arguments bound: bare sizes from the quick path, or a scope from the exact one."""

_Parameter = inspect.Parameter


def _undecided(*args: Any, **kwargs: Any) -> None:
    """The quick path of a function that has none."""


def _is_default(value: Any, default: Any) -> bool:
    # The types come first, since older torch cannot trace `is` between unlike containers.
    return type(value) is type(default) and value is default


class _Compiled:
    """The checks of one function. A contract swaps them all at once, since other threads may be using it."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        hints: Mapping[str, Resolved],
        local_names: Mapping[str, Any],
    ) -> None:
        signature = inspect.signature(function)
        declared = {name: Declared(hint) for name, hint in hints.items()}
        self.about = Declarations(declared, is_record=False), "", False
        offsets = [n for n, each in declared.items() if n != "return" and Offsets() in each.markers]
        compiler = Compiler(local_names, offsets)
        # Each parameter's name, check and default. A default is not checked.
        self.parameters: list[tuple[str, Check, Any]] = []
        for parameter in signature.parameters.values():
            hint = placed(hints.get(parameter.name, Resolved(Any)), parameter.default, is_field=False)
            if (check := _parameter_check(compiler, parameter, hint, name)) is not ANYTHING:
                self.parameters.append((parameter.name, check, parameter.default))
        # By "return" and "yield".
        self.results = {
            kind: compiler.annotation(placed(h, is_field=False), name)
            for kind, h in _result_hints(function, hints).items()
        }
        checks = [*(check for _, check, _ in self.parameters), *self.results.values()]
        self.names = frozenset().union(*(check.names for check in checks))
        self.bindable = bindable_names(checks)
        self.is_complete = compiler.is_complete

        code = Code()
        header = _header(signature, code)
        by_name = ", ".join(f"{parameter!r}: {parameter}" for parameter in signature.parameters)
        self.bind = define(name, header, [f"return {{{by_name}}}"], code.constants)
        self.quick_paths: tuple[Callable[..., Any], Callable[..., Any]] = _undecided, _undecided
        # For each size that the quick path returns: its name, and the first parameter that has it.
        self.quick_names: tuple[tuple[str, str], ...] = ()
        if self.is_complete:
            with contextlib.suppress(NotQuickError):
                self._add_quick_paths(code, header, name)

    def _add_quick_paths(self, code: Code, header: str, name: str) -> None:
        """Arguments go quickly only if the result does too, since the exact checks may need their values."""
        first_users: dict[str, str] = {}
        for parameter, check, default in self.parameters:
            if default is _Parameter.empty or (isinstance(check, InstanceCheck) and check.accepts(default)):
                code.value(check, parameter)
            else:
                is_default = f"{code.constant(_is_default)}({parameter}, {code.constant(default)})"
                with code.block(
                    f"if {parameter} is not None:" if default is None else f"if not {is_default}:"
                ):
                    code.value(check, parameter)
            first_users = dict.fromkeys(code.variables, parameter) | first_users
        code.solve(self.bindable)
        for parameter, check, _ in self.parameters:
            first_users = dict.fromkeys(check.names, parameter) | first_users
        results = {kind: code.result_function(check, name) for kind, check in self.results.items()}
        self.quick_paths = code.function(header, name), results.get("return", lambda result, bound: ())
        self.quick_names = tuple((size, first_users[size]) for size in code.variables)


class Contract(Checker):
    """`accept_arguments` and `accept_result` are the quick paths, and the `check_` methods the exact ones."""

    def __init__(
        self,
        function: Callable[..., Any],
        mode: Mode | None,
        frames: Sequence[types.FrameType],
        owner: dict[str, type],
    ) -> None:
        name = getattr(function, "__qualname__", repr(function))
        self.__setstate__({"function": function, "name": name, "mode": mode, "hints": {}})
        self.local_names, self.owner = LocalNames(frames), owner
        self.accept_arguments, self.accept_result = self.compile().quick_paths

    def __getstate__(self) -> dict[str, Any]:
        # The function's globals do not travel with it, so its hints go as they are resolved here.
        self.compile()
        return {"function": self.function, "name": self.name, "mode": self.mode, "hints": self.hints}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["name"], state["mode"])
        self.function: Callable[..., Any] = state["function"]
        self.hints: dict[str, Resolved] = state["hints"]
        self.local_names, self.owner = LocalNames(), {}
        self.compiled: _Compiled | None = None
        self.accept_arguments = self.accept_result = _undecided

    def compile(self) -> _Compiled:
        """Compile, unless that is done. A name that was not defined last time may be by now."""
        if self.compiled is not None and self.compiled.is_complete:
            return self.compiled
        local_names = collections.ChainMap(self.owner, self.local_names)  # type: ignore[arg-type]
        origin = inspect.unwrap(self.function)
        type_parameters = {
            parameter.__name__: parameter for parameter in getattr(origin, "__type_params__", ())
        }
        namespace = collections.ChainMap(type_parameters, local_names, getattr(origin, "__globals__", {}))
        self.hints = {
            name: known
            if (known := self.hints.get(name)) and not known.problem
            else resolve(annotation, namespace)
            for name, annotation in own_annotations(self.function).items()
        }
        self.compiled = _Compiled(self.function, self.name, self.hints, local_names)
        self.local_names.release(will_retry=not self.compiled.is_complete)
        return self.compiled

    def check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope:
        self.compile_now()
        compiled = self.compiled
        assert compiled is not None
        if not torch.compiler.is_compiling():  # a trace has read them already, and guards on them
            self.accept_arguments, self.accept_result = compiled.quick_paths
        arguments = compiled.bind(*args, **kwargs)
        scope = Scope(compiled.bindable, arguments, about=compiled.about)
        run = Run(scope)
        at = Context(run, scope, compiled.names)
        for name, check, default in compiled.parameters:
            if not _is_default(arguments[name], default) or isinstance(check, BrokenCheck):
                self._check(check, arguments[name], name, at)
        for name, check in compiled.results.items():
            if isinstance(check, BrokenCheck):
                self._check(check, None, name, at)
        self._finish(run)
        return scope

    def check_result(self, value: Any, bound: Bound, kind: str = "return") -> None:
        """Each result starts from what the arguments bound: a generator's items may differ."""
        compiled = self.compiled
        assert compiled is not None
        if (check := compiled.results.get(kind)) is None or value is NotImplemented:
            return
        if check.is_plain and check.accepts(value):
            return
        scope = Scope(
            compiled.bindable, bound.arguments if isinstance(bound, Scope) else {}, about=compiled.about
        )
        if isinstance(bound, Scope):
            scope.bound = dict(bound.bound)
        else:
            for (name, path), size in zip(compiled.quick_names, bound, strict=True):
                if size is not None:
                    scope.bound[name] = Binding(size, path)
        run = Run(scope)
        self._check(check, value, kind, Context(run, scope))
        self._finish(run)

    def _check(self, check: Check, value: Any, path: str, at: Context) -> None:
        try:
            check.check(value, path, at)
        except ContractError as error:
            at.run.note(error)
            self.report(error)

    def _finish(self, run: Run) -> None:
        try:
            run.finish()
        except ContractError as error:
            self.report(error)


def _parameter_check(compiler: Compiler, parameter: _Parameter, hint: Resolved, owner: str) -> Check:
    inner = None if hint.problem else unpacked(hint.hint)
    if parameter.kind is _Parameter.VAR_KEYWORD and (record := as_record(inner)):
        return compiler.keywords(record)
    check = compiler.annotation(
        hint._replace(hint=types.GenericAlias(tuple, hint.hint)) if inner else hint, owner
    )
    if inner or check is ANYTHING or isinstance(check, BrokenCheck):
        return check
    if parameter.kind is _Parameter.VAR_POSITIONAL:
        return ItemsCheck(check.text, (tuple,), [check])
    is_keywords = parameter.kind is _Parameter.VAR_KEYWORD
    return MappingCheck(check.text, (dict,), [ANYTHING, check]) if is_keywords else check


def _header(signature: inspect.Signature, code: Code) -> str:
    """The parameter list as source, with each default replaced by the name of a constant."""
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else Text(code.constant(p.default))
        )
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters))[1:-1]


def _is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _result_hints(function: Callable[..., Any], hints: Mapping[str, Resolved]) -> dict[str, Resolved]:
    result = hints.get("return")
    if result is None:
        return {}
    if result.problem or not _is_generator(inspect.unwrap(function)):
        return {"return": result}
    if not _is_generator(function):
        return {}  # the hint is that of the generator inside a context manager
    options = [each for each in union_options(result.hint, []) if each is not type(None)]
    hint = options[0] if len(options) == 1 else None  # of several, it can't be told whose items these are
    arguments = get_args(hint)
    kinds = {"yield": arguments[0]} if arguments else {}
    if get_origin(hint) is collections.abc.Generator and len(arguments) == 3:
        kinds["return"] = arguments[2]
    return {kind: result._replace(hint=type(None) if each is None else each) for kind, each in kinds.items()}
