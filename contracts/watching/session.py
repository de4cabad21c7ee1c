"""Keep one process's wrappers in place: put each in when its module loads, and take all out at the end."""

from __future__ import annotations

import collections
import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import wrapt

from .by_value import sent_by_value, travelling
from .call import Check, Memory
from .journal import Journal, Place
from .patching import Patch, proxy, rebind_imports, wrappers_of
from .settings import Settings
from .startup.batchpact_startup import SCRIPTS, names_script
from .wrapper import Watcher

NOT_IMPORTED = "its module was never imported"
LACKING = "its module has no such function"
NOT_CALLED = "never called"


def _loaded(name: str) -> list[Any]:
    """The module of this name, and the script if that is another copy of it."""
    scripts = [sys.modules[script] for script in SCRIPTS if script in sys.modules]
    modules = [sys.modules.get(name), *(script for script in scripts if names_script(name, vars(script)))]
    return list({id(module): module for module in modules if module is not None}.values())


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_active = True
        self.latest_journal = Journal(settings)
        self._checks: dict[str, Check] = {}
        # For each MODULE:FUNCTION, what wraps it, given its owner and attribute.
        self._wanted: list[tuple[str, Callable[[Any, str], Patch | None]]] = []
        self._done: dict[tuple[int, int], tuple[Any, Patch]] = {}
        self._memories: dict[str, Memory] = collections.defaultdict(functools.partial(Memory, {}))
        self._patches: list[Patch] = []

    def journal(self) -> Journal | None:
        """None once watching has ended. A forked process starts a journal, and a file, of its own."""
        if self.latest_journal.pid != os.getpid():
            self.latest_journal = Journal(self.settings)
        return self.latest_journal if self.is_active else None

    def set_status(self, name: str, status: str) -> None:
        if journal := self.journal():
            journal.set_status(name, status)

    def watch(self, checks: Mapping[str, Check]) -> None:
        """Check each MODULE:FUNCTION from the time that its module is imported."""
        self._checks |= checks
        for name in checks:
            self.set_status(name, NOT_IMPORTED)
        self._want({name: functools.partial(self.wrap, name) for name in checks})

    def before(self, methods: list[str], action: Callable[[Any], None]) -> None:
        """Call `action(self)` before each of these methods. The report leaves them out."""

        def hook(method: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if journal := self.journal():
                try:
                    action(instance)
                except Exception as error:
                    journal.add_failure(Place(methods[0], 0), error)
            return method(*args, **kwargs)

        def wrap(owner: Any, attribute: str) -> Patch | None:
            if not (isinstance(owner, type) and hasattr(owner, attribute)):
                return None
            self._patches.append(patch := Patch(owner, attribute, proxy(owner, attribute, hook)))
            return patch

        self._want(dict.fromkeys(methods, wrap))

    def _want(self, wanted: Mapping[str, Callable[[Any, str], Patch | None]]) -> None:
        self._wanted += wanted.items()
        self.wrap_what_is_loaded()
        for module in {name.partition(":")[0] for name in wanted}.difference(sys.modules):
            wrapt.register_post_import_hook(lambda module: self.wrap_what_is_loaded(), module)

    def wrap_what_is_loaded(self) -> None:
        """It may be called again: a module that is half imported may yet define or replace a function."""
        copied = []
        for number, (name, wrap) in enumerate(self._wanted) if self.is_active else ():
            module_name, _, qualname = name.partition(":")
            *classes, attribute = qualname.split(".")
            for module in _loaded(module_name):
                owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), classes, module)
                earlier_owner, earlier = self._done.get((id(module), number), (None, None))
                if earlier and earlier_owner is owner and earlier.is_in_place():
                    continue
                if patch := wrap(owner, attribute):
                    self._done[id(module), number] = owner, patch
                    copied += [(patch.original, patch.wrapped)] * patch.is_global
        rebind_imports(copied)

    def watcher(self, name: str, function: Any) -> Watcher:
        return Watcher(name, function, self._checks[name], self._memories[name], self.journal)

    def wrap(self, name: str, owner: Any, attribute: str) -> Patch | None:
        """Give a function of a module, a class or an instance the check of `name`, unless it has it."""
        is_named, is_instance = name in self.settings.functions, not isinstance(owner, (type, ModuleType))
        try:
            if (function := getattr(owner, attribute, None)) is None:
                self.set_status(name, LACKING)
                return None
            if isinstance(function, type) or not callable(function):
                raise TypeError(f"it is of type {type(function).__name__}, not a function")
            if (self.journal, self._checks[name]) in [
                getattr(each, "token", None) for each in wrappers_of(function)
            ]:
                return None
            place = sent_by_value(owner, attribute) if is_named else None
            watcher = self.watcher(name, getattr(*place) if place else function)
            if place:
                patch = Patch(*place, lambda original: travelling(original, watcher))
            else:
                watcher.owner = owner if is_instance else None
                patch = Patch(owner, attribute, proxy(owner, attribute, watcher))
        except Exception as error:
            self.set_status(name, f"it cannot be wrapped: {error}")
            return None
        # A profile's trainer is not held, since it has a model. Its wrapper does nothing once we stop.
        self._patches += [patch] * (is_named or not is_instance)
        self.set_status(name, NOT_CALLED)
        return patch

    def stop(self) -> None:
        """From now on the wrappers only pass their calls on."""
        self.is_active = False
        self.latest_journal.record.close()

    def unwrap(self) -> None:
        for patch in reversed(self._patches):
            patch.undo()
        rebind_imports([(patch.wrapped, patch.original) for patch in self._patches if patch.is_global])
        self._patches.clear()
