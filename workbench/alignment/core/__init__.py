"""Forced alignment of one window of up to 30 s."""
