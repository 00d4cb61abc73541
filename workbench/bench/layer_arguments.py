"""Defines `layer_inputs`, which records the arguments that a layer gets in a real call of its model."""

import contextlib
from typing import Any

import torch
from torch import nn

from ..graph.module_state import original_class, restored
from ..kernels._common.torch_internals import tensors_in
from ..models.replacement import Layer, find_layers, replace
from ..models.replacement.arguments import Arguments
from ..models.state import original_classes
from .profile import copy_arguments, owner_and_method


def _is_strided(args: tuple[Any, ...]) -> bool:
    return not all(each.is_contiguous() for each in tensors_in(args) if each.layout == torch.strided)


def _same_results(first: object, second: object) -> bool:
    ones, others = tensors_in(first), tensors_in(second)
    return [each.shape for each in ones] == [each.shape for each in others] and all(
        torch.allclose(one, other, 1e-3, 1e-5, equal_nan=True) for one, other in zip(ones, others, strict=True)
    )


def layer_inputs(model: Any, layer: Layer, /, *inputs: Any, **keywords: Any) -> dict[str, tuple[Any, ...]]:
    """Run `model(*inputs, **keywords)` once, and return a layer's arguments for each distinct shape, by a label.

    `model` is a module, a method of one, or a function. `layer` is a class or a module's name. Each tuple starts with
    the module, and the result is ready to be the `inputs` of a `KernelBenchmark`.

    >>> model = nn.Sequential(nn.ELU(), nn.Conv1d(2, 4, 3), nn.ELU(), nn.ELU())
    >>> list(layer_inputs(model, nn.ELU, torch.ones(1, 2, 9)))
    ['0 [1, 2, 9]', '2 [1, 4, 7]']
    """
    owner, method = owner_and_method(model, inputs, keywords)
    names = {module: name for name, module in find_layers(owner, layer).items()}
    gpus = {each.device for each in (*owner.parameters(), *tensors_in((inputs, keywords))) if each.is_cuda}
    found: dict[object, tuple[Any, ...]] = {}

    def record(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = original_class(module).forward  # type: ignore[attr-defined]
        values, left_over = Arguments(forward).fit(args, kwargs)
        key = forward, *[(each.shape, each.dtype) for each in (*tensors_in(values), *module.parameters())]
        # A kernel that is right on a strided view is seldom wrong on a contiguous tensor, so keep the view.
        if key in found and _is_strided(found[key]) >= _is_strided(values):
            return module(*args, **kwargs)
        found[key] = module, *copy_arguments(values, {}, owner)[0]  # the model may overwrite them later
        if not left_over:
            return module(*args, **kwargs)
        by_position = None
        with contextlib.suppress(TypeError), restored(module.modules(), module.buffers()), torch.random.fork_rng(gpus):
            by_position = module(*copy_arguments(values, {}, owner)[0])
        if not _same_results(result := module(*args, **kwargs), by_position):
            raise ValueError(
                f"{names[module] or 'the model'} gives another result without its keywords {sorted(left_over)}, and a "
                "tuple holds only arguments by position; choose a module inside it"
            )
        return result

    with torch.inference_mode(False), torch.no_grad(), restored(owner.modules(), owner.buffers()):
        args, kwargs = copy_arguments(inputs, keywords, owner)
        with original_classes(owner), replace(owner, layer, record):
            getattr(owner, method)(*args, **kwargs)
    if not found:
        raise ValueError(f"this call of the model never calls {getattr(layer, '__name__', layer)}")
    labelled: dict[str, tuple[Any, ...]] = {}
    for module, *values in found.values():
        label = " ".join([names[module], *(str(list(each.shape)) for each in tensors_in(values)[:3])]).strip()
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = module, *values
    return labelled
