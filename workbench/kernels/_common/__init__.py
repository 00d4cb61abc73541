"""Helpers that all kernels share."""
