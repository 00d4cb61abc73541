"""Lets `profile` call a training step many times, and then puts back all that the steps have changed."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


def needs_gradients(call: Callable[[], object]) -> bool:
    """Call a function without gradients, and return whether it failed for that, as a training step does."""
    try:
        call()
    except RuntimeError as error:
        if "does not require grad" in str(error):
            return True
        raise
    return False


def _parameters_of(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimiser.param_groups for each in group["params"]]


def _restore_optimiser(optimiser: torch.optim.Optimizer, state: Any, weights: dict[Tensor, Tensor]) -> None:
    optimiser.load_state_dict(state)
    for parameter, value in weights.items():
        parameter.data.copy_(value)


@contextlib.contextmanager
def steps_taken_back(parameters: Iterable[Tensor], variables: Iterable[Any]) -> Iterator[None]:
    """Restore the gradients after a block, and each optimiser that has stepped, with its weights.

    Of `variables`, the schedulers, the gradient scalers and whatever else has a state dict are restored too.
    """
    seen: set[torch.optim.Optimizer] = set()

    def keep(optimiser: torch.optim.Optimizer, *_: object) -> None:
        if optimiser not in seen:
            seen.add(optimiser)
            weights = {each: each.detach().to("cpu", copy=True) for each in _parameters_of(optimiser)}
            undo.callback(_restore_optimiser, optimiser, copy.deepcopy(optimiser.state_dict()), weights)

    stateful = [x for x in variables if hasattr(type(x), "load_state_dict") and not isinstance(x, nn.Module)]
    named = [getattr(each, "optimizer", each) for each in stateful]  # a scheduler may change one before its first step
    named = [each for each in named if isinstance(each, torch.optim.Optimizer)]
    with contextlib.ExitStack() as undo:
        for parameter in {*parameters, *[each for optimiser in named for each in _parameters_of(optimiser)]}:
            undo.callback(setattr, parameter, "grad", grad := parameter.grad)
            parameter.grad = grad if grad is None else grad.clone()
        for each in stateful:
            if not isinstance(each, torch.optim.Optimizer):
                undo.callback(each.load_state_dict, copy.deepcopy(each.state_dict()))
        for optimiser in named:
            keep(optimiser)
        undo.enter_context(register_optimizer_step_pre_hook(keep))
        yield
