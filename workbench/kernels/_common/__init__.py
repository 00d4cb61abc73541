"""Helpers that all kernels share."""


def cdiv(a: int, b: int) -> int:
    """Return a / b rounded up, like `triton.cdiv`, but with no need for Triton. Numba kernels can call it too."""
    return (a + b - 1) // b
