"""Runs a vocoder or a codec in parts, exactly: as a stream, in tiles, or on a batch of clips of mixed lengths.

`receptive_field` measures any model, which is all that overlap-save needs. For an accelerated model, `stateful` and
`masked` rewrite its fused graph, so that nothing is computed twice.
"""
