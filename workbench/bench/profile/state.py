"""Keeps a profile's many calls from changing the model or its arguments."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import runtime
from ...kernels._common.torch_internals import BUFFERS, BUILTIN_ATTRIBUTES, map_tensors, tensors_in

_SAVED_PARAMETER_BYTES = 1 << 30  # the smallest first. Few calls write a parameter, and a whole copy may not fit


class _CopyAnyTensor(TorchFunctionMode):
    """`copy.deepcopy` refuses a tensor that has a history, as those in a KV cache may."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], model: nn.Module) -> tuple[Any, Any]:
    """A call may write to a tensor, or grow a KV cache, so each gets its own. References to the model stay."""
    copies: dict[int, Any] = {id(part): part for part in (*model.modules(), *model.parameters())}

    def copy_of(value: Any) -> Any:
        try:
            with _CopyAnyTensor():
                return copy.deepcopy(value, copies)
        except Exception as error:
            runtime.warn_once(f"profile's calls share an argument, as it cannot be copied: {runtime.describe(error)}")
            return map_tensors(Tensor.clone, value)

    return list(map(copy_of, args)), {key: copy_of(value) for key, value in kwargs.items()}


def _saved_parameters(model: nn.Module) -> list[Tensor]:
    plain = sorted((each for each in model.parameters() if type(each) is nn.Parameter), key=Tensor.numel)
    totals = itertools.accumulate(each.numel() * each.itemsize for each in plain)
    return [each for each, total in zip(plain, totals, strict=True) if total <= _SAVED_PARAMETER_BYTES]


@contextlib.contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """A call may update running statistics, or keep a stream's state in an attribute."""
    states = [vars(module) for module in model.modules()]
    attributes = [{key: value for key, value in state.items() if key not in BUILTIN_ATTRIBUTES} for state in states]
    containers = [value for state in attributes for value in state.values() if type(value) in (list, dict, set)]
    containers += [state[BUFFERS] for state in states if isinstance(state[BUFFERS], dict)]
    contents = list(map(copy.copy, containers))
    tensors = [tensor for tensor in (*model.buffers(), *tensors_in(attributes)) if not nn.parameter.is_lazy(tensor)]
    tensors = [each for each in tensors + _saved_parameters(model) if each.layout == torch.strided and not each.is_meta]
    values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        for state, before in zip(states, attributes, strict=True):
            for key in state.keys() - before.keys() - BUILTIN_ATTRIBUTES:
                del state[key]
            state.update(before)
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, value in values:
            if not torch.equal(tensor.cpu(), value):
                tensor.data.resize_(value.shape).copy_(value)
