"""Judge all the claims of a call with one launch and one wait."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...triton_kernels.backend import capturing
from ...triton_kernels.rules import NO_ROW, judge
from ..base.errors import ContractError, check_all, faults_of
from ..base.host_copies import is_at_hand
from ..base.modes import warn_once
from ..base.offsets import host_ints, prefetch
from ..markers import Groups
from ..markers.value_rules import ValueRule
from .claim import Claim
from .groups import require_groups
from .masks import require_a_one
from .numbers import FreedError, NotNumbersError

Tallies = dict[tuple[str, ValueRule], dict[int | None, Any]]
"""For each path and rule that is about the merged batch, what each shard has to say."""

_order = attrgetter("order")
_PASSES = NO_ROW, False
_NOTHING_TO_FETCH = contextlib.nullcontext()


class judging:
    """Launch the claims, and fetch the verdicts together with `offsets`. Raise their faults after the block.

    The block checks shapes and offsets. Its errors come first, like the `earlier` ones, and only the faults
    that do not follow from them are added, for warn mode. The `tallies` are judged if the batch `is_whole`.
    """

    def __init__(
        self,
        claims: Iterable[Claim],
        offsets: Iterable[Tensor],
        tallies: Tallies,
        *,
        is_whole: bool = False,
        earlier: Sequence[str] = (),
    ) -> None:
        self.claims, self.offsets = sorted(claims, key=_order), offsets
        self.tallies, self.is_whole = tallies, is_whole
        # The paths at which those errors are.
        self.unsound = earlier
        self.faults: dict[Claim, ContractError] = {}

    def __enter__(self) -> None:
        if reason := why_unreadable():
            warn_once(f"value rules are skipped {reason}", reason)
            self.claims = []
        self.ready: list[Claim] = []
        # The block may bind the axis names that these wait for.
        self.late: list[Claim] = []
        for claim in self.claims:
            (self.ready if claim.is_ready() else self.late).append(claim)
        self.fetching = self._launch(self.ready, [*self.offsets])
        self.fetching.__enter__()

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, ContractError):
                self.unsound = [*self.unsound, *(fault.path for fault in faults_of(error))]
            elif error is not None:
                return
            self._settle(self.ready)
        finally:
            self.fetching.__exit__(None, None, None)
        if self.late:
            with self._launch(self.late, []):
                self._settle(self.late)
        found = self._own_faults() if self.faults or self.unsound else []
        if self.is_whole:
            found += _merged_faults(self.tallies, self.unsound)
        if found:
            check_all(_raise, [error, *found] if error else found)

    def _launch(self, claims: list[Claim], fetched: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Returns the block in which the host can read what `_settle` needs, and the `fetched` tensors."""
        by_device: dict[torch.device, dict[Claim, Any]] = {}
        for claim in claims:
            try:
                claim.prepare()
            except FreedError as cause:
                # At once, since the checks of offsets and the user's tests would read it too.
                raise _blamed(claim, cause) from None
            except (ContractError, NotNumbersError) as error:
                self.faults[claim] = _blamed(claim, error)
                continue
            fetched += claim.fetched
            for grid in claim.cut_grids:
                fetched += grid.offsets
            if claim.task is not None and claim.grid.rows:
                by_device.setdefault(claim.device, {})[claim] = claim.task
        self.launches = [(tasks, judge([*tasks.values()], device)) for device, tasks in by_device.items()]
        fetched += [table for _, table in self.launches]
        return _NOTHING_TO_FETCH if all(map(is_at_hand, fetched)) else prefetch(fetched)

    def _settle(self, claims: list[Claim]) -> None:
        verdicts: dict[Claim, Sequence[int]] = {}
        for tasks, table in self.launches:
            on_host = table.numpy() if table.is_cpu else host_ints(table)
            verdicts.update(zip(tasks, on_host[:, :2].tolist(), strict=True))
        for claim in claims:
            if claim in self.faults or (self.unsound and _reads_any(claim, self.unsound)):
                continue
            try:
                for grid in claim.cut_grids:
                    if grid.verify:
                        grid.verify()
                        grid.verify = None
                row, has_a_one = verdicts.get(claim, _PASSES)
                if row != NO_ROW:
                    raise claim.explain(row)
                if (tally := claim.tally(has_a_one == 1)) is not None and not _is_of_no_rows(claim):
                    self.tallies.setdefault((claim.subject.path, claim.rule), {})[claim.frame.shard] = tally
            except (ContractError, NotNumbersError) as error:
                self.faults[claim] = _blamed(claim, error)

    def _own_faults(self) -> list[ContractError]:
        """Those that are no fault of another's. A rule that some shard has no tally for loses the others'."""
        failed = [claim for claim in self.claims if claim in self.faults and not _is_of_no_rows(claim)]
        upset = {claim for claim in self.claims if _reads_any(claim, self.unsound)}
        for claim in (*failed, *upset):
            self.tallies.pop((claim.subject.path, claim.rule), None)
        faults, self.faults = self.faults, {}  # their tracebacks lead back here, which would be a cycle
        return [
            faults[claim]
            for claim in failed
            if not (claim in upset or (self.unsound and faults[claim].kind not in ("value", "ids")))
            and not _keeps_another_option(claim, failed)
        ]


def _is_of_no_rows(claim: Claim) -> bool:
    """A shard of zero rows may lack any field."""
    return claim.subject.has_rows and claim.frame.rows() == 0


def _keeps_another_option(claim: Claim, failed: list[Claim]) -> bool:
    """Whether its value fits several options of a union, and keeps one. If none, the last is blamed."""
    if not claim.options:
        return False
    own, fitting = claim.options
    # By place, since a claim may have swapped its subject for another reading of the same value.
    place = claim.frame, claim.subject.path
    rivals = [each.options[0] for each in failed if each.options and (each.frame, each.subject.path) == place]
    broken = frozenset().union(*rivals)
    return not (broken >= fitting and max(fitting) in own)


def _reads_any(claim: Claim, paths: Sequence[str]) -> bool:
    return any(overlaps(each.path, paths) for each in (claim.subject, *claim.named) if each)


def overlaps(path: str, others: Sequence[str]) -> bool:
    """Whether one of the others is this path, or leads to it, or goes on from it."""
    pairs = [sorted((path, other), key=len) for other in others]
    return any(not outer or f"{inner}.".startswith((f"{outer}.", f"{outer}[")) for outer, inner in pairs)


def _blamed(claim: Claim, error: ContractError | NotNumbersError) -> ContractError:
    if isinstance(error, NotNumbersError):
        error = claim.error(f"{claim.rule!r} cannot apply to {error}", "type", expected="real numbers")
    error.shard = claim.frame.shard
    return error


def _raise(error: BaseException) -> NoReturn:
    raise error


def why_unreadable() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "inside a transform of torch.func"
    if torch._C._is_tracing():
        return "while torch.jit traces"
    if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(
        torch._C._TorchDispatchModeKey.FAKE
    ):
        return "under FakeTensorMode"
    is_capturing = torch.cuda.is_initialized() and capturing(torch.device("cuda"))  # type: ignore[no-untyped-call]
    return "while a CUDA graph is captured" if is_capturing else None


def judge_merged(
    tallies: Mapping[tuple[str, ValueRule], Mapping[int | None, Any]], earlier: ContractError | None = None
) -> None:
    """Hold the shards together to the rules that are about a whole batch. An `earlier` error comes first."""
    unsound = [fault.path for fault in faults_of(earlier)] if earlier else []
    found = _merged_faults(tallies, unsound)
    check_all(_raise, [earlier, *found] if earlier else found)


def _merged_faults(
    tallies: Mapping[tuple[str, ValueRule], Mapping[int | None, Any]], unsound: Sequence[str]
) -> list[ContractError]:
    faults = []
    for (path, rule), shards in tallies.items():
        if not (unsound and overlaps(path, unsound)):
            try:
                if isinstance(rule, Groups):
                    require_groups(path, rule, shards)
                else:
                    require_a_one(path, shards)
            except ContractError as error:
                faults.append(error)
    return faults
