"""Runs one launch of a Triton kernel on CPU tensors, in a process that can still compile.

It drives Triton's interpreter through private APIs, checked on Triton 3.3, 3.6 and 3.9. That interpreter follows raw
pointers, does no bfloat16 or TF32 arithmetic and has no libdevice, so we add those, and a sanitizer.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from .triton_sanitizer import Sanitizer

_builder = interpreter.interpreter_builder
_TORCH_NAMES = {"rint": "round", "nearbyint": "round", "dividef": "div", "rcp": "reciprocal", "normcdf": "ndtr"}


def _widen(value: Any) -> Any:
    if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16 or value.data.dtype != np.uint16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: TensorHandle) -> TensorHandle:
    """Round to the nearest bfloat16, as a GPU does. The interpreter's own conversion truncates."""
    rounded = torch.from_numpy(np.array(value.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _bfloat16_methods() -> dict[str, Callable[..., Any]]:
    """Return replacements for the interpreter's arithmetic, which would treat bfloat16 as the uint16 that stores it."""

    def in_float32(original: Callable[..., Any], typed_like: int = 0) -> Callable[..., Any]:
        def method(*args: Any) -> Any:
            result = original(*map(_widen, args))
            was_widened = _widen(args[typed_like]) is not args[typed_like]
            return _narrow(result) if was_widened and result.data.dtype == np.float32 else result

        return method

    def cast(source: Any, target: Any, original: Callable[..., Any] = _builder.cast_impl) -> Any:
        return _narrow(_widen(source)) if target.scalar == tl.bfloat16 else original(_widen(source), target)

    return {
        **{name: in_float32(getattr(_builder, name)) for name in ("binary_op", "unary_op", "create_fma")},
        "create_dot": in_float32(_builder.create_dot, typed_like=2),
        "cast_impl": cast,
        "get_bf16": lambda value: _narrow(_builder.get_fp32(value)),
    }


def _dot_in_tf32(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the interpreter's `dot` so that, like tensor cores in TF32, it ignores the last 13 bits of a float32."""

    def truncate(value: TensorHandle) -> TensorHandle:
        return TensorHandle((value.data.view(np.int32) & -(1 << 13)).view(np.float32), tl.float32)

    def dot(a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if precision.name == "TF32" and a.dtype.scalar == tl.float32:
            a, b = truncate(a), truncate(b)
        return original(a, b, total, precision, *rest)

    return dot


def _reduce_in_float32(original: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(input: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(input, "dtype", None) != tl.bfloat16:
            return original(input, *args, **kwargs)
        return original(input.to(tl.float32), *args, **kwargs).to(tl.bfloat16)

    return reduce


def _emulate(name: str) -> Callable[..., Any]:
    """Return a stand-in for a libdevice function, built on the PyTorch function of the same name.

    Approximate variants become exact.
    """
    plain = (name[5:-1] if name.startswith("fast_") else name).removesuffix("_rn")
    plain = _TORCH_NAMES.get(plain, plain)
    function = getattr(torch, plain, None) or getattr(torch.special, plain, None)

    def call(*args: Any) -> Any:
        if function is None or name == "round":  # torch rounds halves to even, and libdevice away from zero
            raise NotImplementedError(f"the interpreter has no libdevice.{name}")
        values = [tl.core.tensor.__mul__(tl.full([], 1, tl.int8), arg) for arg in args]
        like = functools.reduce(tl.core.tensor.__mul__, values)  # for the broadcast shape and the promoted type
        result = function(*[torch.from_numpy(np.array(value.handle.data, like.handle.data.dtype)) for value in values])
        if result.dtype == torch.bool:
            like = like != like
        return tl.tensor(TensorHandle(result.numpy(), like.dtype), like.type)

    return call


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _emulate(name)


def _interpretable(function: Any) -> Any:
    """Return a copy of a kernel's function, rewritten for the interpreter.

    The copy gets its own globals, because the interpreter writes to them, and they may be those of a user's notebook.
    """
    names = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    for key, value in names.items():
        if isinstance(value, types.ModuleType) and value.__name__.endswith(".libdevice"):
            names[key] = _Libdevice()
        elif isinstance(value, types.FunctionType) and str(value.__module__).endswith(".libdevice"):
            names[key] = _emulate(value.__name__)
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return interpreter.FunctionRewriter(copy).rewrite_ast()


@contextlib.contextmanager
def _interpreted_language() -> Iterator[None]:
    """Switch `triton.language` to the interpreter's versions, and restore it afterwards.

    Those versions break compilation, and older Tritons never put the originals back.
    """
    extras = [tl.extra, *(value for value in vars(tl.extra).values() if hasattr(value, "libdevice"))]  # cuda and hip
    owners = [tl, tl.core, tl.math, *extras, *(value for value in vars(tl.core).values() if isinstance(value, type))]
    saved = [(owner, dict(vars(owner))) for owner in owners]
    try:
        interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # older Triton's version fails with NumPy 2.4
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):  # bind it as a method, so that `x.sum()` passes x
                setattr(tl.tensor, name, functools.partialmethod(member))
        for module in extras:
            module.libdevice = _Libdevice()
        for module in (tl, tl.core):
            module.reduce, module.associative_scan = map(_reduce_in_float32, (module.reduce, module.associative_scan))
        with mock.patch.object(interpreter, "_patch_lang"):
            yield
    finally:
        for owner, before in saved:
            for name in vars(owner).keys() - before.keys():
                delattr(owner, name)
            for name, value in before.items():
                if vars(owner).get(name) is not value:
                    setattr(owner, name, value)


def interpret(
    function: Any, arguments: dict[str, Any], grid: tuple[int, ...], sanitizer: Sanitizer, *, reverse: bool, tf32: bool
) -> None:
    """Run the Python `function` of a kernel, one program at a time.

    `reverse` starts from the last program. Pass `tf32` if the kernel, compiled for the card, multiplies in TF32.
    """
    rewritten = functools.cache(_interpretable)
    last, set_index = [size - 1 for size in (*grid, 1, 1)[:3]], _builder.set_grid_idx
    methods: dict[str, Any] = _bfloat16_methods() | sanitizer.methods()
    if tf32:
        methods["create_dot"] = _dot_in_tf32(methods["create_dot"])
    # The overflow checks are slow, and their result is dropped outside debug mode.
    methods["options"] = dataclasses.replace(_builder.options, sanitize_overflow=False)
    if reverse:
        methods["set_grid_idx"] = lambda *index: set_index(*[end - at for end, at in zip(last, index, strict=True)])

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return rewritten(helper.fn)(*args, **kwargs)

    with (
        _interpreted_language(),
        mock.patch.multiple(_builder, create=True, **methods),
        mock.patch.object(JITFunction, "__call__", call_helper),
        mock.patch.object(InterpretedFunction, "__call__", call_helper),
        np.errstate(all="ignore"),  # masked lanes may divide by zero
    ):
        interpreter.GridExecutor(rewritten(function), list(arguments), grid)(**arguments)
