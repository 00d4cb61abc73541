"""A clone to trace, so that tracing changes nothing in the model, and so that side effects can be noticed."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import BUILTIN_ATTRIBUTES
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...runtime import Unsupported
from .._common.class_swap import clone_module
from .._common.guards import MAX_DEPTH, StrictGuards, is_config_object


class SideEffect(Unsupported):
    """The call does something that a replay of its graph would not. A cache that fills once does so only once."""


def check_traceable(module: nn.Module) -> None:
    """Hooks must run once for each call, and a replaced `forward` is bound to the model, not to its clone."""
    for name, part in module.named_modules():
        if len(torch_internals.hooks_of(part)) > len(torch_internals.weight_norm_hooks(part)) or "forward" in vars(
            part
        ):
            raise Unsupported(f"{name or 'it'} has a hook or a replaced forward")
        if torch_internals.is_compiled(part):
            raise Unsupported(f"{name or 'it'} is compiled")


def save_rng(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def has_drawn(device: torch.device, saved: list[Tensor]) -> bool:
    return not all(map(torch.equal, saved, save_rng(device)))


def restore_rng(device: torch.device, saved: list[Tensor]) -> None:
    if has_drawn(device, saved):
        torch.set_rng_state(saved[0])
        if device.type == "cuda":
            torch.cuda.set_rng_state(saved[1], device)


class Generators:
    """Follows PyTorch's generators. Seeding or restoring one is not an operation, so a graph would miss it."""

    def __init__(self, device: torch.device) -> None:
        self._devices = list(dict.fromkeys([torch.device("cpu"), device]))
        self._latest: list[bytes] = []
        self._earlier: set[bytes] = set()
        self._seeds: list[int] = []

    def _states(self) -> list[bytes]:
        return [state.numpy().tobytes() for state in save_rng(self._devices[-1])]

    def _initial_seeds(self) -> list[int]:
        on_gpu = [torch.cuda.default_generators[each.index] for each in self._devices if each.type == "cuda"]
        return [generator.initial_seed() for generator in (torch.default_generator, *on_gpu)]

    def start(self) -> None:
        self._seeds = self._initial_seeds()
        for device, seed in zip(self._devices, self._seeds, strict=False):
            self._earlier.add(torch.Generator(device).manual_seed(seed).get_state().numpy().tobytes())
            torch.rand(1, device=device)  # or the caller may just have set the very seed that the model sets
        self.advanced()

    def advanced(self) -> bool:
        """Since it was last asked."""
        before, self._latest = self._latest, self._states()
        self._earlier.update(self._latest)
        return before != self._latest

    def were_reset(self) -> bool:
        """A draw by another thread is no reset: it leads to a state that has not been seen."""
        states = self._states()
        returned = any(new != old and new in self._earlier for new, old in zip(states, self._latest, strict=True))
        return returned or self._initial_seeds() != self._seeds


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())


class Clone:
    """Shares the model's parameters. Its buffers and other attributes are copies."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the model's tensor: it, and the clone's
        self.module: nn.Module = clone_module(model, lambda _, tensor: self._tensor(tensor))
        self._counterparts = {model.get_submodule(path): part for path, part in self.module.named_modules()}
        for part in self.module.modules():
            recomputed = {hook.name for hook in torch_internals.weight_norm_hooks(part)}
            for key in vars(part).keys() - BUILTIN_ATTRIBUTES - recomputed:
                vars(part)[key] = self._attribute(vars(part)[key])

    def _tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.tensors:
            ordinary = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_meta
            if not ordinary or (tensor.numel() and not tensor.untyped_storage().nbytes()):
                raise Unsupported("its weights are not ordinary tensors: they are quantised, sharded or offloaded")
            self.tensors[id(tensor)] = tensor, tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
        return self.tensors[id(tensor)][1]

    def _attribute(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):  # a submodule that is also kept in a plain list
            return self._counterparts.get(value, value)
        if depth and type(value) is tuple:
            return tuple(self._attribute(item, depth - 1) for item in value)
        if not depth or not (isinstance(value, dict | list | deque | set | np.ndarray) or is_config_object(value)):
            return value
        try:
            clone = copy.copy(value)
        except Exception:  # the guards still detect a write to it
            return value
        if clone is not value:
            if isinstance(value, dict | list | deque):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    clone[key] = self._attribute(item, depth - 1)
            if is_config_object(clone):
                vars(clone).update({key: self._attribute(item, depth - 1) for key, item in vars(value).items()})
        return clone

    @contextlib.contextmanager
    def without_side_effects(self, device: torch.device) -> Iterator[None]:
        """Puts back every random number generator. Raises SideEffect if the body changed what a graph cannot."""
        guards, saved = StrictGuards(self.module), save_rng(device)
        generators: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        states = [get() for get, _ in generators]
        try:
            yield
        finally:
            restore_rng(device, saved)
            drew = False
            for (get, put), state in zip(generators, states, strict=True):
                if not all(map(np.array_equal, get(), state)):
                    drew = True
                    put(state)
        if drew:
            raise SideEffect("it draws random numbers outside PyTorch")
        copies = [(real, own) for real, own in self.tensors.values() if real is not own]
        if not guards.check(self.module) or not all(_same_values(*pair) for pair in copies):
            raise SideEffect("it keeps state between calls")
