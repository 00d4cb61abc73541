"""Forced alignment of recordings of any length."""
