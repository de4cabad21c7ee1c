"""All the value rules of a call, judged in one pass."""
