"""Says what we know about PyTorch's functions, by the names under which the tracer sees them."""

import functools
import operator
import re
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import runtime
from ...kernels.conv.weights import Geometry
from ..ir import Example, Node, example, is_node, meta, traced_value
from ..ops import NOISE

SIZES = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"}
# These give the same answer in every call that a graph serves.
METADATA = {
    *("dtype", "device", "get_device", "layout", "itemsize", "element_size", "requires_grad", "grad_fn", "__hash__"),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_floating_point", "is_complex", "is_nested", "is_sparse"),
    "_set_grad_enabled",
}
TO_NUMBER: dict[str, Any] = {
    "item": operator.pos,
    "__int__": int,
    "__float__": float,
    "__bool__": bool,
    "__index__": operator.index,
}
EXPOSE_MEMORY = {"numpy", "__array__", "data_ptr", "__dlpack__", "__cuda_array_interface__"}
READS = {*TO_NUMBER, "tolist", "numpy", "__array__", "equal", "allclose", "__contains__", "is_nonzero"}
# If one of these returns its argument itself, it does so for every shape.
MAY_DO_NOTHING = {"to", "type", "type_as", "float", "half", "bfloat16", "cpu", "cuda", "dropout", "dropout1d"}
# These return a view or a copy, depending on the shape. So do those in MAY_DO_NOTHING, if given a `memory_format`.
_MAY_RETURN_A_VIEW = {"reshape", "reshape_as", "contiguous", "flatten", "ravel"}
_IN_PLACE_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_AUGMENTED = {f"__i{name}__": name for name in (*_IN_PLACE_OPERATORS, "lshift", "rshift")}
_ON_NUMBERS = {(name, 2): getattr(operator, name) for name in ("add", "sub", "mul")}
_ON_NUMBERS |= {("div", 2): np.divide, ("ceil", 1): np.ceil, ("floor", 1): np.floor}
_COMPARISONS = ("eq", "__eq__", "ne", "lt", "le", "gt", "ge")
VIEWS = {"view", "reshape", "transpose", "permute", "mT", "squeeze", "unsqueeze", "__getitem__", "chunk", "unbind"}
# These, and the operations that PyTorch tags as pointwise, follow their operands' strides instead of copying them.
# `norm` is not among them: on a CPU, its error along a long, strided axis can be 25 times that along a contiguous one.
_ANY_LAYOUT = VIEWS | {
    *("split", "narrow", "unfold", "flatten", "contiguous", "to", "type_as", "float", "half", "bfloat16"),
    *("sum", "mean", "var", "std", "rdiv", "rpow"),
}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
FILLS = {
    f"{new}{name}{like}" for name in ("zeros", "ones", "full") for new, like in (("", ""), ("new_", ""), ("", "_like"))
}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"}
EXPANDS = {"expand", "expand_as", "broadcast_to"}
LINEAR = "linear layer"  # `ops.linear`, which a pass makes
CONVOLUTION_ARGUMENTS = {
    "conv1d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "conv_transpose1d": ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
}
CONVOLUTION_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}
POOL_ARGUMENTS = {
    "avg_pool1d": ("input", "kernel_size", "stride", "padding"),
    "max_pool1d": ("input", "kernel_size", "stride", "padding", "dilation"),
}
_PRODUCT_ARGUMENTS = {LINEAR: ("input", "weight", "bias"), **CONVOLUTION_ARGUMENTS}


def is_property(function: Any) -> bool:
    """Return whether the call reads a property such as `shape`, which arrives as a call of its `__get__`."""
    return getattr(function, "__name__", "") == "__get__"


def name_of(function: Any) -> str:
    """Return the name of a function, or of a property.

    Another library's function or custom operator gets its module's name too, so that it is not taken for PyTorch's.
    """
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or "torch"
    if is_property(function):
        return getattr(function.__self__, "__name__", name)
    is_foreign = module.partition(".")[0] != "torch" or (module.startswith("torch._ops.") and module[11:] != "aten")
    return f"{module.rpartition('.')[2]}::{name}" if is_foreign else name


def may_return_a_view(name: str, kwargs: dict[str, Any]) -> bool:
    return name.partition(".")[0] in _MAY_RETURN_A_VIEW or (name in MAY_DO_NOTHING and "memory_format" in kwargs)


@functools.cache
def is_pointwise(name: str) -> bool:
    operation: Any = getattr(torch.ops.aten, name, None)
    overloads = operation.overloads() if callable(operation) else ()
    return any(torch.Tag.pointwise in getattr(operation, each).tags for each in overloads)


def _is_matrix_product(equation: object) -> bool:
    """Return whether an einsum multiplies matrices. A dot product's error depends on the layout, as a norm's does.

    >>> _is_matrix_product("bct, bdt -> bcd"), _is_matrix_product("bct,bct->bc"), _is_matrix_product("bct,t->bc")
    (True, False, False)
    """
    if not (found := re.fullmatch(r"([^,]*),([^,]*)->(.*)", str(equation).replace(" ", ""))):
        return False
    first, second, result = map(set, found.groups())
    return bool((first - second) & result and (second - first) & result)


def suits_any_layout(node: Node) -> bool:
    """Return whether the operation gives the same values in any layout, and about as fast. A `view` is a `reshape`."""
    name = meta(node).operation if meta(node).operation in VIEWS else meta(node).operation.strip("_")
    if name == "view":
        return not node.kwargs and not isinstance(node.args[1], torch.dtype)
    if name == "einsum":
        return _is_matrix_product(node.args[0])
    return name in _ANY_LAYOUT or (name.isidentifier() and is_pointwise(name) and not meta(node).random)


def operands(node: Node) -> Any:
    """Return the arguments whose values the node reads, without those that only give its result a shape or a type."""
    name = meta(node).operation
    if name in FILLS:
        return node.kwargs.get("fill_value", node.args[-1]) if "full" in name else ()
    if node.target in (Tensor.size, Tensor.dim) or name in NOISE:
        return ()
    if name in (*RESHAPES, *EXPANDS, "to", "type_as"):
        return node.args[0] if node.args else node.kwargs["input"]
    return node.args, node.kwargs


def written_by(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the arguments that the operation writes to."""
    name = name.partition(".")[0]  # as in aten.add_.Tensor
    in_place = name in (*_AUGMENTED, "__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return (args[:1] or list(kwargs.values())[:1]) if in_place or kwargs.get("inplace") else kwargs.get("out")


def out_of_place(name: str) -> str:
    """Return the name of an in-place operation's ordinary form.

    >>> out_of_place("add_"), out_of_place("__idiv__"), out_of_place("__setitem__")
    ('add', 'div', '__setitem__')
    """
    return _AUGMENTED.get(name, name if name.endswith("__") else name.removesuffix("_"))


def arguments(args: Any, kwargs: Any, names: tuple[str, ...], **defaults: Any) -> dict[str, Any]:
    """Return a call's arguments by name. Any beyond `names` are keyed by position, so that the caller notices them."""
    keys = [*names, *map(str, range(len(names), len(args)))]
    return {**defaults, **dict(zip(keys, args, strict=False)), **kwargs}


def _in_float32(function: Any, *values: float) -> float:
    return float(function(*map(np.float32, values)))


def _is_integer(operand: Any) -> bool:
    value = traced_value(operand)
    return value.dtype == torch.int64 if isinstance(value, Example) else type(value) is int


def on_numbers(node: Node) -> tuple[Any, ...] | None:
    """Return a call on Python's numbers that gives the same value as this operation on 0-d tensors, if we know one."""
    name, dtype, operands = meta(node).operation, example(node).dtype, node.args
    if name in _COMPARISONS and not node.kwargs and all(map(_is_integer, operands)):
        return getattr(operator, name), *operands
    if node.kwargs or dtype not in (torch.int64, torch.float32):
        return None
    if name == "long" or (name, operands[1:]) == ("to", (torch.int64,)):
        return int, operands[0]
    name, operands = ("sub", operands[::-1]) if name == "__rsub__" else (name, operands)
    if (function := _ON_NUMBERS.get((name, len(operands)))) and dtype == torch.float32:
        return _in_float32, function, *operands
    return (function, *operands) if function and len(operands) == 2 else None


class Convolution(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    geometry: Geometry
    padding: tuple[int, int]
    output_padding: int
    shape: tuple[int, int, int]  # the output's shape when it was traced
    dtype: torch.dtype
    assumed: list[Node]  # the symbolic sizes among its settings, which must keep their values


def convolution(name: str, args: Any, kwargs: Any, device: torch.device) -> Convolution | None:
    """Describe a call if it is a valid convolution that our kernel can compute. Otherwise return None."""
    if name not in _PRODUCT_ARGUMENTS:
        return None
    given = arguments(args, kwargs, _PRODUCT_ARGUMENTS[name], **CONVOLUTION_DEFAULTS)
    x, weight, bias = tensors = [given.pop(key) for key in ("input", "weight", "bias")]
    given = {key: v[0] if isinstance(v, tuple | list) and len(v) == 1 else v for key, v in given.items()}
    assumed = [value for value in given.values() if is_node(value)]
    given = {key: traced_value(value) for key, value in given.items()}
    given = {key: int(value) if isinstance(value, Integral) else value for key, value in given.items()}
    padding, transposed = given.pop("padding"), name == "conv_transpose1d"
    examples: list[Example] = [example(each) for each in tensors if each is not None]
    if meta(x).static or not all(
        type(value) is int and value >= (key != "output_padding") for key, value in given.items()
    ):
        return None
    if len(example(x).shape) != 3 or len(example(weight).shape) != 3 or any(e.device != device for e in examples):
        return None
    dtypes = {each.dtype for each in examples}
    autocast = torch.is_autocast_enabled(device.type)
    if not dtypes <= {*runtime.KERNEL_TYPES} or (len(dtypes) > 1 and not autocast):
        return None

    geometry, extra = Geometry(given["stride"], given["dilation"], given["groups"], transposed), given["output_padding"]
    (batch, channels, length), width = example(x).shape, example(weight).shape[2]
    if padding == "valid" or (padding == "same" and geometry.stride == 1):
        total = geometry.dilation * (width - 1) * (padding == "same")
    elif type(padding) is int and padding >= 0:
        total = 2 * padding
    else:
        return None
    inputs, outputs = geometry.channels(example(weight).shape)
    shape = (batch, outputs, geometry.output_length(length, width, total, extra))
    valid = inputs == channels and min(*shape, length, width) > 0 and extra < max(geometry.stride, geometry.dilation)
    if not valid or not geometry.has_kernel(example(weight).shape) or (bias and example(bias).shape != (outputs,)):
        return None
    dtype = torch.get_autocast_dtype(device.type) if autocast else example(x).dtype
    return Convolution(x, weight, bias, geometry, (total // 2, total - total // 2), extra, shape, dtype, assumed)
