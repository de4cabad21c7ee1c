from .marker import Marker


class RowIds(Marker):
    """Non-blank strings, one per row, none repeated in a batch or across its shards."""
