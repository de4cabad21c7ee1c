from .marker import Marker


class Rows(Marker):
    """One entry per row. `name` binds the row count, and `dim` is the axis that holds the rows."""

    dim = 0

    def __init__(self, name: str | None = None, *, dim: int = 0) -> None:
        if type(dim) is not int:
            raise ValueError(f"Rows(dim={dim!r}): the axis must be a whole number")
        if name is not None and not (isinstance(name, str) and name.strip().isidentifier()):
            raise ValueError(f"Rows({name!r}): the name must be an identifier, such as 'n'")
        self.name = name and name.strip()
        if dim:
            self.dim = dim

    @property
    def row_axis(self) -> int:
        return self.dim


class Layers(Rows):
    """A tuple, perhaps of tuples, whose every item has the rows."""


class WideningRows(Rows):
    """A NumPy column whose dtype NumPy chose from its values, and which may widen where no value changes."""
