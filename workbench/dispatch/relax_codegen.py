"""A TVM BYOC (bring your own codegen) back end that runs each partition in PyTorch, sharing tensors through DLPack.

The generated functions are Python callbacks, so a compiled module runs only in the process that ran the pass.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor
from tvm import relax

NAME = "workbench_torch"

Step = tuple[str, tuple[int, ...], Any]  # (operator, indices of its operands among the values so far, attribute)


def _matmul(dtype: str, left: Tensor, right: Tensor) -> Tensor:
    return left.to(getattr(torch, dtype)) @ right.to(getattr(torch, dtype))


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "relax.matmul": _matmul,
    "relax.permute_dims": lambda axes, x: x.permute(axes or list(reversed(range(x.ndim)))),
    "relax.add": lambda _, x, y: x + y,
    "relax.multiply": lambda _, x, y: x * y,
    "relax.nn.relu": lambda _, x: x.relu(),
    "relax.nn.gelu": lambda _, x: torch.nn.functional.gelu(x),
}


def _steps(partition: Any) -> tuple[Step, ...]:
    """Return a partition's operations in order. A partition defines one inner function, and calls it once."""
    inner, call = (binding.value for block in partition.body.blocks for binding in block.bindings)
    indices = {
        inside: list(partition.params).index(outside) for inside, outside in zip(inner.params, call.args, strict=True)
    }
    steps: list[Step] = []
    for binding in (binding for block in inner.body.blocks for binding in block.bindings):
        name, attributes = binding.value.op.name, binding.value.attrs
        if name not in _OPERATORS:
            raise NotImplementedError(f"the bridge to PyTorch has no {name}, which {inner.attrs['Composite']} needs")
        axes = tuple(map(int, attributes.axes or ())) if name == "relax.permute_dims" else None
        setting = str(binding.var.ty.dtype) if name == "relax.matmul" else axes
        steps.append((name, tuple(indices[operand] for operand in binding.value.args), setting))
        indices[binding.var] = len(partition.params) + len(steps) - 1
    return tuple(steps)


def _run(steps: Sequence[Step], *arguments: Any) -> None:
    """Run a partition's steps, and write the result to the last argument.

    Symbolic sizes are passed too, and ignored.
    """
    *values, result = (torch.from_dlpack(each) if hasattr(each, "__dlpack__") else None for each in arguments)
    for name, indices, setting in steps:
        values.append(_OPERATORS[name](setting, *(values[index] for index in indices)))
    result.copy_(values[-1])  # type: ignore[union-attr, arg-type]


@tvm.register_global_func(f"relax.ext.{NAME}", override=True)
def _generate(partitions: Sequence[Any], options: object, constants: object) -> list[Any]:
    for partition in partitions:
        run = functools.partial(_run, _steps(partition))
        tvm.register_global_func(str(partition.attrs["global_symbol"]), run, override=True)
    return []


def reassign_partitions(module: Any, library: str) -> Any:
    """Reassign the library's partitions to this back end. Each symbol has a hash of its steps, to avoid clashes."""
    module = module.clone()
    for name, function in list(module.functions_items()):
        if isinstance(function, relax.Function) and function.attrs.get("Codegen") == library:
            pattern = function.body.blocks[0].bindings[0].value.attrs["Composite"]
            digest = hashlib.sha256(repr((len(function.params), _steps(function))).encode()).hexdigest()[:8]
            module[name] = function.with_attrs({"Codegen": NAME, "global_symbol": f"{NAME}.{pattern}.{digest}"})
    return module
