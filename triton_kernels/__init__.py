"""Triton kernels, their CPU twins and the torch reference. Internal: use `batchpact.contracts`."""
