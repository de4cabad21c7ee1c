"""The mypy plugin, enabled by `plugins = ["batchpact.stubs.plugin"]`.

It gives torch's tensor classes the members of `jagged.pyi`, and reports each write to `_ragged_idx`.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import tokenize
from collections.abc import Callable
from pathlib import Path

from mypy import fastparse, types
from mypy.errorcodes import ErrorCode
from mypy.errors import Errors
from mypy.nodes import AssignmentStmt, ClassDef, Decorator, FuncDef, MypyFile, NameExpr, Statement
from mypy.options import Options
from mypy.plugin import FunctionContext, Plugin, ReportConfigContext

from ..codemods import noqa
from .writes import ATTRIBUTE, MARK_FUNCTION, is_mark, mark_writes, names_a_tensor_base

__all__ = ["plugin"]

RAGGED_WRITE = ErrorCode("ragged-write", f"Check that {ATTRIBUTE} is never written", "batchpact")
MESSAGE = (
    f'"{ATTRIBUTE}" is read-only: writing it moves no data and can corrupt the rows; '
    "call batchpact.contracts.ragged.repack(tensor, dim=...) instead"
)

_STUB = Path(__file__).with_name("jagged.pyi")
_TENSOR_CLASSES = {"torch._tensor": "Tensor", "torch.nested._internal.nested_tensor": "NestedTensor"}


class RaggedPlugin(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._trees: dict[str, MypyFile] = {}
        self._prepared: dict[str, MypyFile] = {}
        self._tree_count = 0
        sources = (_STUB, Path(__file__), Path(__file__).with_name("writes.py"), Path(noqa.__file__))
        self._digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()

    def set_modules(self, modules: dict[str, MypyFile]) -> None:
        super().set_modules(modules)
        self._trees = modules

    def report_config_data(self, ctx: ReportConfigContext) -> str:
        """Keep mypy from reusing a cache that was written without this very plugin."""
        return self._digest

    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        self._prepare(file)
        return []

    def get_type_analyze_hook(self, fullname: str) -> None:
        """Prepare the trees that `get_additional_deps` never sees.

        Those are the files that are parsed again because an import of theirs changed, and all files in a
        parallel worker. mypy asks for this hook before any module's first statement, to type its `__name__`.
        """
        if len(self._trees) != self._tree_count:
            self._tree_count = len(self._trees)
            for tree in self._trees.values():
                self._prepare(tree)

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], types.Type] | None:
        return self._check_call if fullname == MARK_FUNCTION else None

    def allow(self, ctx: FunctionContext) -> None:
        """Hear of a marked write that turned out to be to an object's own attribute."""

    def _check_call(self, ctx: FunctionContext) -> types.Type:
        if not is_mark(ctx.context):
            return ctx.default_return_type
        written = ctx.arg_types[0][0]
        if _owns_attribute(written):
            self.allow(ctx)
            return written
        if not has_noqa(_read(ctx.api.path), ctx.context.line, ctx.context.end_line or ctx.context.line):
            ctx.api.fail(MESSAGE, ctx.context, code=RAGGED_WRITE)
        # Any keeps mypy from reporting the same write under a second code.
        return types.AnyType(types.TypeOfAny.from_error)

    def _prepare(self, tree: MypyFile) -> None:
        if tree.is_stub or self._prepared.get(tree.fullname) is tree:
            return
        self._prepared[tree.fullname] = tree
        mark_writes(tree)
        if name := _TENSOR_CLASSES.get(tree.fullname):
            for statement in tree.defs:
                if isinstance(statement, ClassDef) and statement.name == name:
                    self._apply_stub(statement)

    def _apply_stub(self, cls: ClassDef) -> None:
        """Replace just these members: a stub file would have to restate the whole of torch's module."""
        stub = fastparse.parse(_STUB.read_bytes(), str(_STUB), None, Errors(self.options), self.options)
        (jagged,) = (statement for statement in stub.defs if isinstance(statement, ClassDef))
        members = {name: member for member in jagged.defs.body if (name := _defined_name(member))}
        kept = [member for member in cls.defs.body if _defined_name(member) not in members]
        cls.defs.body[:] = [*kept, *members.values()]


def has_noqa(source: str, first_line: int, last_line: int) -> bool:
    """Whether one of these lines has the `noqa` that allows the write for `batchpact check`."""
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.start[0] > last_line:
                break
            # mypy's own comment is left to mypy, which would call it unused if no error came.
            if (
                token.type == tokenize.COMMENT
                and token.start[0] >= first_line
                and noqa.silences(token.string, "BP101")
            ):
                return not noqa.allows_in_mypy(token.string)
    return False


def _read(path: str) -> str:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeError):
        return ""


def _defined_name(statement: Statement) -> str | None:
    if isinstance(statement, AssignmentStmt) and isinstance(target := statement.lvalues[0], NameExpr):
        return target.name
    return statement.name if isinstance(statement, FuncDef | Decorator) else None


def _owns_attribute(written: types.Type) -> bool:
    """Whether this is known to be no tensor, and has a writable attribute that merely shares the name."""
    written = types.get_proper_type(written)
    if isinstance(written, types.UnionType):
        items = [item for item in types.get_proper_types(written.items) if item != types.NoneType()]
        return all(map(_owns_attribute, items))
    if isinstance(written, types.TypeVarType):
        return _owns_attribute(written.upper_bound)
    if isinstance(written, types.TypeType):
        return _owns_attribute(written.item)
    if isinstance(written, types.FunctionLike) and written.is_type_obj():
        info = written.type_object()
    elif isinstance(written, types.Instance):
        info = written.type
    else:
        return False
    member = info.get(ATTRIBUTE)
    if member is None or isinstance(member.node, Decorator):  # a property with no setter
        return False
    return not any(
        base.fullname == "torch._tensor.Tensor" or names_a_tensor_base(base.defn) for base in info.mro
    )


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls."""
    return RaggedPlugin
