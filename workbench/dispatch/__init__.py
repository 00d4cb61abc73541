"""Compiler passes that send each matrix product to the right kernel: `fx` for PyTorch, and `relax` for TVM."""
