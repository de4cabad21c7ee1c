"""All the value rules of a call, judged in one pass. Each task finds the first row that breaks one rule."""

from .launch import judge
from .tasks import DTYPES, NO_ROW, Kind, Operand, Side, Task, bounds_in

__all__ = ["DTYPES", "NO_ROW", "Kind", "Operand", "Side", "Task", "bounds_in", "judge"]
