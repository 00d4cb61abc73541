"""Checks the `config=` of a kernel call."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral

Config = Mapping[str, int]


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    """
    >>> powers_of_two(4, 32)
    (4, 8, 16, 32)
    """
    return tuple(low << shift for shift in range((high // low).bit_length()))


def checked(config: Config | None, allowed: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The known hints of `config`. An unknown key only warns, so that kernels stay free to change their hints."""
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict with keys from {list(allowed)}, got {type(config).__name__}")
    known: dict[str, int] = {}
    for key, value in config.items():
        if key not in allowed:
            warnings.warn(f"workbench: config key {key!r} is ignored; the hints are {list(allowed)}", stacklevel=3)
        elif isinstance(value, bool) or not isinstance(value, Integral) or value not in allowed[key]:
            raise ValueError(f"config[{key!r}] must be one of {list(allowed[key])}, got {value!r}")
        else:
            known[key] = int(value)
    return known
