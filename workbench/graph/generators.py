"""Gives one thread random numbers of its own, so that PyTorch's global generators are never rewound.

All threads share those generators. If we put back an earlier state, another thread would draw the same numbers twice.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels._common import torch_internals

_FACTORIES = ("rand", "randn", "randint", "randperm")
_FILLS = {"rand_like": Tensor.uniform_, "randn_like": Tensor.normal_, "randint_like": Tensor.random_}
_MAX_REPEATS = 100  # more calls than a profile makes

States = dict[torch.device, Tensor]
Draw = Callable[[torch.Generator | None], Any]  # None stands for the global generator


def generator_states(device: torch.device) -> States:
    states = {torch.device("cpu"): torch.get_rng_state()}
    if device.type != "cpu":
        states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def _restore(states: States) -> None:
    for device, state in states.items():
        torch.set_rng_state(state) if device.type == "cpu" else torch.get_device_module(device).set_rng_state(
            state, device
        )


@contextlib.contextmanager
def rewound(states: States) -> Iterator[None]:
    """Repeat earlier draws in a block, as PyTorch's checkpointing does. Fused attention takes no generator of ours."""
    now = generator_states(list(states)[-1]) if states else {}
    _restore(states)
    try:
        yield
    finally:
        _restore(now)


def _with_generator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Draw | None:
    """Return the call as a function of its generator, or None if the operator takes none, as in fused attention."""
    name = operator.__name__.partition(".")[0]
    kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
    if "generator" in torch_internals.argument_names(operator):
        return lambda generator: operator(*args, **kwargs, generator=generator)
    if name in _FACTORIES:
        return lambda generator: getattr(torch, name)(*args, **kwargs, generator=generator)
    if name in _FILLS and "out" not in kwargs:
        fill: Any = _FILLS[name]
        return lambda generator: fill(torch.empty_like(args[0], **kwargs), *args[1:], generator=generator)
    if name == "native_dropout" and args[1] < 1 and args[2] is not False:
        return lambda generator: torch_internals.dropout(args[0], 1 - args[1], generator)
    return None


class PrivateDraws:
    """Makes this thread draw random numbers from private generators, seeded with `seed`, inside its `with` block.

    With `start`, the generators start from those states instead. Once a device's private generator reaches its state in
    `until`, draws on that device use the global generator again.
    """

    def __init__(self, seed: int = 0, start: States | None = None, until: States | None = None) -> None:
        self.count = 0  # the number of random operators that have run
        self._seed, self._until = seed, until or {}
        self._generators = {device: torch.Generator(device).set_state(state) for device, state in (start or {}).items()}
        self._kept: list[tuple[torch.device, Draw]] | None = [] if start else None

    def __enter__(self) -> "PrivateDraws":
        self._leave = torch_internals.push_transparent_mode(self._dispatch)
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave()

    def has_reached(self, device: torch.device, states: States) -> bool:
        return device in states and torch.equal(self._generators[device].get_state(), states[device])

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        if composite := torch_internals.composite_kernel(operator):  # in inference mode, dropout is not yet decomposed
            with contextlib.ExitStack() as mode:
                mode.callback(torch_internals.push_transparent_mode(self._dispatch))
                return composite(*args, **kwargs)
        given = dict(zip(torch_internals.argument_names(operator), args, strict=False)) | kwargs
        if given.get("generator") is not None:
            return operator(*args, **kwargs)
        draw = _with_generator(operator, args, kwargs)
        self.count += bool(draw or given.get("dropout_p") or (given.get("dropout") and given.get("train")))
        device = torch.device(kwargs.get("device") or (args[0].device if isinstance(args[0], Tensor) else "cpu"))
        if device.type != "cpu" and device.index is None:
            device = torch.empty(0, device=device).device
        if draw is None or device.type == "meta" or self.has_reached(device, self._until):
            return operator(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        if self._kept is not None:
            self._kept.append((device, draw))
        return draw(self._generators[device])

    def draw_again(self, device: torch.device, *, globally: bool) -> None:
        """Repeat the recorded draws on a device, to advance a generator. Draws are recorded only with `start`."""
        for where, draw in self._kept or ():
            if where == device:
                draw(None if globally else self._generators[device])


class Attempts:
    """Gives each attempt at one call the noise that the first attempt got, so that a seed gives the stock result."""

    def __init__(self) -> None:
        self._first: States = {}

    def __bool__(self) -> bool:
        """Return whether any attempt has been made, and so may have drawn random numbers."""
        return bool(self._first)

    @contextlib.contextmanager
    def attempt(self, device: torch.device) -> Iterator[None]:
        now = generator_states(device)
        first = self._first = self._first or now
        if first is now or all(map(torch.equal, first.values(), now.values())):
            yield
            return
        with PrivateDraws(start=first, until=now) as private:
            yield
        for each in now:
            if not private.has_reached(each, now):  # it drew differently, so the global generator must skip those draws
                private.draw_again(each, globally=True)


@contextlib.contextmanager
def draws_taken_back(device: torch.device, call: Callable[[], object]) -> Iterator[None]:
    """Restore the global random generators after a block that runs `call` repeatedly.

    This is for timing, which the overhead of `PrivateDraws` would distort.
    A generator is restored only if calls of `call` alone explain its new state, which shows that no other thread drew.
    """
    before = generator_states(device)
    try:
        yield
    finally:
        if not all(map(torch.equal, before.values(), generator_states(device).values())):
            _take_back(before, call)


def _take_back(before: States, call: Callable[[], object]) -> None:
    with PrivateDraws(start=before) as private, contextlib.suppress(Exception):  # the block has raised that already
        call()
    for each, state in before.items():
        for _ in range(_MAX_REPEATS):
            if private.has_reached(each, generator_states(each)):
                _restore({each: state})
                break
            private.draw_again(each, globally=False)
