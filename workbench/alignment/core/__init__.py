"""Aligns a text to one window of up to 30 s.

A frame is one output of Whisper's encoder, and lasts 20 ms. A step is 10 ms, the grid on which boundaries are placed. A
row is one token of the text, in the attention or the cost matrix.
"""
