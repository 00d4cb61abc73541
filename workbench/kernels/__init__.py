"""The kernels: one folder an operation, with what they share beside them."""
