"""Runtime contracts for batches, and the operations that keep them."""

from .errors import ContractError, ContractWarning

__all__ = ["ContractError", "ContractWarning"]
