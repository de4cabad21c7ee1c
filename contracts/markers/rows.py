from .marker import Marker


class Rows(Marker):
    """One entry per row. `name` binds the row count, like the name of an axis."""

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name.strip().isidentifier()):
            raise ValueError(f"Rows({name!r}): the name must be an identifier, such as 'n'")
        self.name = name and name.strip()


class WideningRows(Rows):
    """A NumPy column whose bools, ints and floats may widen where no value changes."""
