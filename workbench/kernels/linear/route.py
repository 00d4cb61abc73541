"""Which products are decoding, and so go to a matrix-vector kernel. `linear` and both passes ask here."""

FEW_ROWS = 2  # the crossover with cuBLAS on an H100


def is_decoding(rows: int | None) -> bool:
    """Whether a product has so few rows that reading its weights is all of its work. None is any number."""
    return rows is not None and rows <= FEW_ROWS
