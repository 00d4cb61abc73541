"""Compiler passes that route each matmul to a GEMV kernel or to BLAS: `fx` for PyTorch, and `relax` for TVM."""
