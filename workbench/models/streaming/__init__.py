"""Runs a vocoder or a codec in parts, exactly: as a stream, in tiles, or on a batch of clips of mixed lengths.

`receptive_field` measures any model, which is all that overlap-save needs. For an accelerated model, `plan` also runs
the stream-state or the mask pass on its fused graph, so that nothing is computed twice.
"""
