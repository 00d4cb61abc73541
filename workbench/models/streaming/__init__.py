"""Runs a vocoder or a codec in parts, exactly: as streams, in tiles, or on a batch of clips of mixed lengths.

`tracing` gets any module or function to the analysis in `graph/streaming`, and `plan` keeps the result.
"""
