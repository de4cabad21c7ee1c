from .marker import Marker


class Offsets(Marker):
    """One entry more than there are rows: from 0, never falling, and ending at the packed length."""
