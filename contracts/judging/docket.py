"""Judge all the claims of a call with one launch and one wait."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...triton_kernels.backend import capturing
from ...triton_kernels.rules import NO_ROW, judge
from ..base.errors import ContractError, check_all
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


@contextlib.contextmanager
def judging(claims: Sequence[Claim], offsets: Iterable[Tensor], tallies: Tallies) -> Iterator[None]:
    """Launch the claims, and fetch the verdicts together with `offsets`. Raise their faults after the block.

    The block checks shapes and offsets, whose errors come first: they may be why a rule can't apply.
    """
    ready: list[Claim] = []
    late: list[Claim] = []
    for claim in sorted(claims, key=attrgetter("order")):
        (ready if claim.is_ready() else late).append(claim)
    docket = _Docket(ready, tallies)
    with prefetch([*offsets, *docket.launch()]):
        yield
        docket.settle()
    # The block may have bound the axis names that the others wait for.
    if late:
        docket = _Docket(late, tallies)
        with prefetch(docket.launch()):
            docket.settle()


class _Docket:
    def __init__(self, claims: list[Claim], tallies: Tallies) -> None:
        self.claims, self.tallies = claims, tallies
        self.errors: dict[Claim, Exception] = {}
        self.launches: list[tuple[list[Claim], Tensor]] = []
        self.verdicts: dict[Claim, list[int]] = {}

    def launch(self) -> list[Tensor]:
        """Returns the tensors that `settle` will read on the host."""
        if reason := why_unreadable():
            warn_once(f"value rules are skipped {reason}", reason)
            self.claims = []
        by_device: dict[torch.device, list[Claim]] = {}
        fetched: list[Tensor] = []
        for claim in self.claims:
            try:
                claim.prepare()
            except FreedError as cause:
                # At once, since the checks of offsets and the user's tests would read it too.
                raise _cannot_apply(claim, cause) from None
            except (ContractError, NotNumbersError) as error:
                self.errors[claim] = error
                continue
            fetched += claim.fetched
            for grid in claim.grids:
                fetched += grid.offsets
            if claim.task is not None and claim.grid.rows:
                by_device.setdefault(claim.device, []).append(claim)
        for device, claims in by_device.items():
            self.launches.append((claims, judge([claim.task for claim in claims if claim.task], device)))
        return [*fetched, *(verdicts for _, verdicts in self.launches)]

    def settle(self) -> None:
        for claims, verdicts in self.launches:
            self.verdicts.update(zip(claims, host_ints(verdicts).tolist(), strict=True))
        check_all(self._settle, self.claims)

    def _settle(self, claim: Claim) -> None:
        # A shard of zero rows may lack any field.
        if claim.subject.has_rows and claim.frame.rows() == 0:
            return
        try:
            if claim in self.errors:
                raise self.errors.pop(claim)
            for grid in claim.grids:
                if grid.verify:
                    grid.verify()
                    grid.verify = None
            row, has_a_one = self.verdicts.get(claim, (NO_ROW, False))
            if row != NO_ROW:
                raise claim.explain(row)
            if (tally := claim.tally(bool(has_a_one))) is not None:
                self.tallies.setdefault((claim.subject.path, claim.rule), {})[claim.frame.shard] = tally
        except NotNumbersError as cause:
            raise _cannot_apply(claim, cause) from None
        except ContractError as error:
            error.shard = claim.frame.shard
            raise


def _cannot_apply(claim: Claim, cause: NotNumbersError) -> ContractError:
    problem = f"{claim.rule!r} cannot apply to {cause}"
    return claim.error(problem, "type", shard=claim.frame.shard, expected="real numbers")


def why_unreadable() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "inside a transform of torch.func"
    if torch._C._is_tracing():
        return "while torch.jit traces"
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return "under FakeTensorMode"
    is_capturing = torch.cuda.is_initialized() and capturing(torch.device("cuda"))  # type: ignore[no-untyped-call]
    return "while a CUDA graph is captured" if is_capturing else None


def judge_merged(tallies: Mapping[tuple[str, ValueRule], Mapping[int | None, Any]]) -> None:
    """Hold the shards together to the rules that are about a whole batch."""

    def judge_one(key: tuple[str, ValueRule]) -> None:
        path, rule = key
        if isinstance(rule, Groups):
            require_groups(path, rule, tallies[key])
        else:
            require_a_one(path, tallies[key])

    check_all(judge_one, tallies)
