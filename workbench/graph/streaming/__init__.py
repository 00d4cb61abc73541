"""The stream-state pass: turns a traced graph into one that takes its input in chunks, and keeps what it needs of them.

The input's time steps are called frames and the output's samples, for an encoder too. A period is the shortest shift of
the input that only shifts the output: one frame for a decoder, and one hop for an encoder. A value's rate is its number
of time steps in a period.

    shapes.py       each value's time axis, batch axis and rate
    period.py       the period
    rules.py        what each operation does along time. `attention.py` has attention, and `measure.py` the rest
    analysis.py     each value's delay, and the model's receptive field
    lengths.py      the lengths of clip for which the model takes the traced branches
    codes.py        the codes that the model can look up
    rewrite.py      the new graph, which is made with `builder.py`, and calls the functions in `state.py`
    pool.py         the state of all the streams
    engine.py       runs that graph: from CUDA graphs, or on a CPU from a `recording.py`
"""
