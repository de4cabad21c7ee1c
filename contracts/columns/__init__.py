"""What each marker does: a column checks, joins, takes and stores the fields that carry it."""

from __future__ import annotations

from .. import markers
from ..containers.kinds import JAGGED
from ..markers.shared import Derived, Undeclared
from .column import Column, Field
from .groups import with_groups
from .offsets import OffsetsColumn
from .outlined import Outlined, OutlinedColumn
from .packed import PackedColumn
from .padded import PaddedColumn
from .ragged import RaggedColumn
from .reduced import ReducedColumn
from .row_ids import RowIdsColumn
from .rows import RowsColumn
from .shared import SharedColumn, TracksColumn
from .undeclared import DerivedColumn, UndeclaredColumn

_COLUMNS: dict[type, type[Column]] = {
    markers.Offsets: OffsetsColumn,
    markers.Packed: PackedColumn,
    markers.Padded: PaddedColumn,
    markers.Ragged: RaggedColumn,
    markers.Reduced: ReducedColumn,
    markers.RowIds: RowIdsColumn,
    markers.Rows: RowsColumn,
    markers.Shared: SharedColumn,
    markers.Tracks: TracksColumn,
    Derived: DerivedColumn,
    Outlined: OutlinedColumn,
    Undeclared: UndeclaredColumn,
}
_GROUPED = {column: with_groups(column) for column in (RowsColumn, PaddedColumn, PackedColumn, RaggedColumn)}


def column_for(field: Field) -> Column:
    column = next(_COLUMNS[cls] for cls in type(field.marker).__mro__ if cls in _COLUMNS)
    if column is RowsColumn and JAGGED in field.kinds:
        column = RaggedColumn
    is_grouped = any(isinstance(rule, markers.Groups) for rule in field.rules)
    return (_GROUPED[column] if is_grouped and column in _GROUPED else column)(field)
