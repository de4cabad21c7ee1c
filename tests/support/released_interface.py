"""The public interface as plain data, and the ways in which a later one can break it."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from released_batches import ERROR, MARKERS, SCHEMA

from batchpact.contracts import describe

MODULES = [f"batchpact.contracts{name}" for name in ("", ".ragged", ".distributed", ".replay")]
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def _is_ours(cls):
    return cls.__module__.startswith("batchpact.")


def _members(cls):
    """Methods with their parameters. A property, a constant and an attribute of instances are all alike."""
    own = {name for base in cls.__mro__ if _is_ours(base) for name in vars(base)}
    for instance in (*MARKERS, SCHEMA, ERROR, describe({"x": [1]})):
        if type(instance) is cls:
            own |= set(getattr(instance, "__dict__", ()))
    found = {name: getattr(cls, name, None) for name in sorted(own) if name[0] != "_" or name == "__len__"}
    return {
        name: parameters(each) if inspect.isroutine(each) else "attribute" for name, each in found.items()
    }


def _export(value):
    if inspect.ismodule(value):
        return {"kind": "module"}
    if not inspect.isclass(value):
        return {"kind": "function", "parameters": parameters(value)}
    bases = [base.__name__ for base in (ValueError, UserWarning, tuple) if issubclass(value, base)]
    described = {"kind": "class", "bases": bases, "members": _members(value)}
    # A Signature is made by `describe`, and ContractWarning has the constructor of a builtin.
    if value.__name__ not in ("Signature", "ContractWarning"):
        described["parameters"] = parameters(value)
    return described


def exports():
    modules = map(importlib.import_module, MODULES)
    return {
        f"{module.__name__}.{name}": _export(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


def parameter_breaks(old, new):
    """Only optional parameters may be added, and only where they move no other."""
    now = {each["name"]: each for each in new}
    breaks = [f"{each} is now {now.get(each['name'])}" for each in old if each != now.get(each["name"])]
    before, after = ([each["name"] for each in side if each["kind"] in _BY_POSITION] for side in (old, new))
    if after[: len(before)] != before:
        breaks.append(f"the positions {before} are now {after}")
    known = {each["name"] for each in old}
    required = [each["name"] for each in new if "default" not in each and not each["kind"].startswith("VAR_")]
    return breaks + [f"{name} is new and required" for name in required if name not in known]


def export_breaks(old, new):
    if new is None or new["kind"] != old["kind"]:
        return [f"is no longer a {old['kind']}"]
    breaks = [f"is no longer a {base}" for base in old.get("bases", ()) if base not in new["bases"]]
    breaks += parameter_breaks(old.get("parameters", []), new.get("parameters", []))
    for name, was in old.get("members", {}).items():
        now = new["members"].get(name)
        if isinstance(was, list) and isinstance(now, list):
            breaks += [f"{name}: {each}" for each in parameter_breaks(was, now)]
        elif was != now:
            breaks.append(f"{name}: {was} is now {now}")
    return breaks


def batchpact(*arguments, cwd=None):
    command = [Path(sys.executable).with_name("batchpact"), *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def subcommands():
    return re.findall(r"^    (\S+)", batchpact("--help").stdout, re.MULTILINE)


def usage(subcommand):
    """Each optional flag, with each of its choices, and what else the usage line has, in its order."""
    line = " ".join(batchpact(subcommand, "--help").stdout.partition("\n\n")[0].split()[3:])
    flag = re.compile(r"\[(-[\w-]+) ?([^]]*)\]")
    flags = []
    for name, value in flag.findall(line):
        values = value.strip("{}").split(",") if value.startswith("{") else [value and "VALUE"]
        flags += [f"{name} {each}".strip() for each in values]
    return {"flags": flags, "arguments": " ".join(flag.sub("", line).split())}
