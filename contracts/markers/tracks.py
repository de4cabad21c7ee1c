from .marker import Marker


class Tracks(Marker):
    """A mapping or list of batches that may differ in row count. On concat they join one by one."""
