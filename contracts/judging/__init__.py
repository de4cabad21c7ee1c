"""What each value rule does. A claim holds one value to one rule; a docket judges a call's claims."""

from __future__ import annotations

from .. import markers
from ..markers.value_rules import ValueRule
from .claim import Claim
from .closeness import CloseClaim
from .groups import GroupsClaim
from .holds import HoldsClaim
from .masks import MaskClaim
from .positions import PositionsClaim
from .ranges import FiniteClaim, WithinClaim

_CLAIMS: dict[type, type[Claim]] = {
    markers.Close: CloseClaim,
    markers.Finite: FiniteClaim,
    markers.Groups: GroupsClaim,
    markers.Holds: HoldsClaim,
    markers.Mask: MaskClaim,
    markers.Positions: PositionsClaim,
    markers.Within: WithinClaim,
}


def claim_class(rule: ValueRule) -> type[Claim]:
    return _CLAIMS.get(type(rule)) or next(_CLAIMS[cls] for cls in type(rule).__mro__ if cls in _CLAIMS)
