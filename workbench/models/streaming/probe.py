"""Runs a model so that NaN marks exactly the values that depend on a marked input.

Arithmetic spreads NaN by itself. The dispatch mode here corrects the cases where it would spread too far, as through
masked attention, or not far enough, as through integer codes. The fast paths of `accelerate` do not run under a
dispatch mode, so this sees the model's own operations.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.generators import PrivateDraws
from ...kernels._common import cdiv, torch_internals
from ...kernels._common.torch_internals import BUFFERS, PARAMETERS, tensors_in
from ...kernels.snake.op import geometry_of_call

Observer = Callable[[str, Callable[..., Any], Any, dict[str, Any]], Any]

_NOISE = {"rand", "rand_like", "randn", "randn_like", "normal", "normal_", "uniform_"}
_LOSE_NAN = {"sign", "sgn", "nan_to_num", "heaviside", "fmax", "fmin", "hardshrink", "softshrink"}
_MASKED = -1e4  # an attention mask adds this or less to the scores that it hides
_lock = threading.RLock()  # torch.compile's stance is global, so only one thread at a time may set and restore it


class Inexact(ValueError):
    """A part of the model's output cannot be computed from a part of its input."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"this model cannot be run exactly in parts: {reason}")
        self.reason = reason


def _refuse_writes_to_the_model(name: str, args: Any) -> None:
    """Refuse an operator that would write to the model, before it does. NaN would stay in a running mean."""
    written = args[3:5] if "batch_norm" in name and args[5:6] == (True,) else args[:1] if name.endswith("_") else ()
    if written and (targets := {each.data_ptr() for each in torch_internals.storages_in(written)} - {0}):
        held = [list(vars(part)[store].values()) for part in running_modules() for store in (BUFFERS, PARAMETERS)]
        if targets & {each.data_ptr() for each in torch_internals.storages_in([each for each in held if each])}:
            raise Inexact(f"{running_layer()} changes its own state in a call; it may need model.eval()")


@contextlib.contextmanager
def intercepting(observer: Observer | None = None) -> Iterator[list[tuple[int, str]]]:
    """Send this thread's operators through `observer(name, operator, args, kwargs)`.

    All noise is zero in the block. The list that it yields gets each draw's size and layer.
    """
    noise: list[tuple[int, str]] = []

    class Mode(torch_internals.dispatch_mode_class()):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, name = kwargs or {}, func.name().partition(".")[0].removeprefix("aten::")
            if func.namespace == "aten" and (composite := torch_internals.composite_kernel(func)):
                with self:  # for inference tensors, operators such as conv1d are not yet decomposed
                    return composite(*args, **kwargs)
            _refuse_writes_to_the_model(name, args)
            if name in _NOISE or "empty" in name:  # fresh memory may hold NaN
                result = func(*args, **kwargs).zero_()
                if name in _NOISE:
                    noise.append((result.numel(), running_layer()))
                return result
            return observer(name, func, args, kwargs) if observer else func(*args, **kwargs)

    with (
        _lock,
        torch.inference_mode(False),
        torch.no_grad(),
        torch_internals.without_compilation(),
        PrivateDraws(),
        Mode(),
    ):
        yield noise


def running_modules() -> list[nn.Module]:
    """Return the modules with a method that is running inside `intercepting`, the innermost first.

    We read them from the Python stack. If the model is a function, only global hooks could find its modules, and those
    would disturb other threads.
    """
    found: list[nn.Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not call_model.__code__:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            found.append(owner)
        frame = frame.f_back
    return found


def owner_of(model: Any) -> tuple[Any, str]:
    """Return (module, method name) if the model is a module or a module's method, and otherwise (None, "")."""
    if isinstance(model, nn.Module):
        return model, "__call__"
    owner = getattr(model, "__self__", None)
    named = isinstance(owner, nn.Module) and inspect.ismethod(model) and getattr(owner, model.__name__, None) == model
    return (owner, model.__name__) if named else (None, "")


def call_model(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    y = model(x)
    if not isinstance(y, Tensor):
        raise TypeError(
            f"the model returns a {type(y).__name__}; pass a function that returns one tensor, with time last"
        )
    return y if y.ndim else y[None]


class Growth(NamedTuple):
    """Identifies an operator that gave more NaN than it did on a shorter input."""

    key: tuple[str, int]  # its name, and how many calls of that name came before
    layer: str

    @property
    def is_attention(self) -> bool:
        return "bmm" in self.key[0] or "scaled_dot_product" in self.key[0]

    @property
    def is_local(self) -> bool:
        """Whether the operator's receptive field is bounded, however long the input is."""
        return any(word in self.key[0] for word in ("conv", "pool", "pad", "upsample", "snake"))


class EarlyExit(BaseException):
    """Ends a call early. It is a BaseException, so a model does not catch it by accident."""


def _attention(func: Any, args: Any, kwargs: Any) -> Any:
    """Run fused attention so that NaN reaches only the queries that may attend to a marked key.

    With equal scores, attention averages the values that the mask allows. So an extra call finds those queries.
    """
    query, key, value, *rest = args
    marked = (key.isnan().any(-1) | value.isnan().any(-1))[..., None].expand_as(value).to(value.dtype).contiguous()
    reached = func(torch.zeros_like(query), torch.zeros_like(key), marked, *rest, **kwargs)[0] > 0
    result = func(query.nan_to_num(), key.nan_to_num(), value.nan_to_num(), *rest, **kwargs)
    result[0].masked_fill_(reached | query.isnan().any(-1, keepdim=True), torch.nan)
    return result


class Marking:
    """Tracks how NaN spreads through one call. Integers cannot hold NaN, so we compare them with an unmarked call."""

    def __init__(self, shorter: "Marking | None") -> None:
        self.counts: dict[tuple[str, int], int] = {}  # by operator and index of its call: the NaN in that result
        self.growth: Growth | None = None  # the first operator that gave more NaN than on the shorter input
        self.widest_gap = 0.0  # the largest span of a dilated convolution, as a share of its input's length
        self.largest = 0  # the elements in the largest result that holds NaN
        self.attends = False
        self.roots: dict[nn.Module, None] = {}  # the outermost modules
        self._earlier, self._suspect = (shorter.counts, shorter.growth) if shorter else ({}, None)
        self._booleans: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor, and which of its values are marked
        self._calls, self._from_integers, self._scores = Counter[str](), list[Tensor](), torch.Size()

    @staticmethod
    def _reads_integers(name: str, args: Any, result: Any) -> bool:
        looks_up = name in ("embedding", "index", "index_select", "gather", "_to_copy")
        floats = isinstance(result, Tensor) and result.is_floating_point()
        return looks_up and floats and any(not each.is_floating_point() for each in tensors_in(args))

    def unmarked(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if self._reads_integers(name, args, result := func(*args, **kwargs)):
            self._from_integers.append(result.clone())
        return result

    def _compute(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if "scaled_dot_product" in name:
            self.attends = True
            return _attention(func, args, kwargs)
        if name == "bmm":  # 0 × NaN is NaN, but an attention weight of zero must not spread it
            reached = func((args[0] != 0).to(args[0].dtype), args[1].isnan().to(args[1].dtype)) > 0
            result = func(args[0], args[1].nan_to_num()).masked_fill_(reached, torch.nan)
        elif name == "_to_copy" and args[0].is_floating_point() and kwargs.get("dtype") in (torch.int32, torch.int64):
            result = func(args[0].nan_to_num(), **kwargs)  # as an index, NaN would be out of range
        else:
            result = func(*args, **kwargs)
        if "bmm" in name and result.shape[-1] == result.shape[-2]:
            self._scores, self.attends = result.shape[-2:], True
        if name in ("add", "add_", "baddbmm") and result.shape[-2:] == self._scores:
            if isinstance(mask := args[name != "baddbmm"], Tensor) and result.ndim:
                result.copy_(torch.where(mask <= _MASKED, mask, result))
        elif self._from_integers and self._reads_integers(name, args, result):
            result = result.masked_fill(result != self._from_integers.pop(0), torch.nan)
        return result

    def _keep_marks(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Carry NaN through operators that drop it, such as comparisons and `sign`, and return the result.

        A boolean tensor cannot hold NaN, so its mask is stored in `_booleans`.
        """
        given = tensors_in(args)
        marks = [self._booleans[id(each)][1] for each in given if id(each) in self._booleans]
        if name == "_local_scalar_dense" and (marks or result != result):
            raise Inexact(f"{running_layer()} reads a value that depends on the signal, and may branch on it")
        if func.is_view and marks and isinstance(result, Tensor):
            marks = [func(marks[0], *args[1:], **kwargs)]
        elif torch.Tag.pointwise in func.tags or name in ("_to_copy", "masked_fill", "masked_fill_"):
            if name in _LOSE_NAN or getattr(result, "dtype", None) == torch.bool:
                marks += [each.isnan() for each in given if each.is_floating_point()]
        elif marks:
            raise Inexact(f"{running_layer()} uses {name} on a comparison of the signal, which cannot be followed")
        if marks and (mark := functools.reduce(torch.logical_or, marks).expand(result.shape).contiguous()).any():
            if result.is_floating_point():
                return result.masked_fill_(mark, torch.nan)
            self._booleans[id(result)] = result, mark
        return result

    def marked(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = self._keep_marks(name, func, args, kwargs, self._compute(name, func, args, kwargs))
        if name in ("convolution", "embedding"):
            self.roots |= dict.fromkeys(running_modules()[-1:])
        if name == "convolution" and (dilation := args[5][-1]) > 1:
            self.widest_gap = max(self.widest_gap, dilation * (args[1].shape[-1] - 1) / args[0].shape[-1])
        if func.is_view or not (outputs := tensors_in(result)) or outputs[0].shape[-2:] == self._scores:
            return result
        key = name, self._calls[name]
        self._calls[name] += 1
        self.counts[key] = count = int(outputs[0].isnan().sum())
        self.largest = max(self.largest, outputs[0].numel() * bool(count))
        if self.growth is None and count > self._earlier.get(key, count):
            self.growth = Growth(key, running_layer())
            if self._suspect and self._suspect.key == key and not self.growth.is_local:
                raise EarlyExit
        return result


class MarkingPadding(Marking):
    """Pads every layer's input with NaN, to find the outputs that depend on padding."""

    def _compute(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        x, *rest = args or [None]
        if name == "convolution" and x.ndim == 3:
            weight, bias, (stride,), (padding,), (dilation,), transposed, *others = rest
            extra = cdiv(dilation * (weight.shape[2] - 1), stride) + 1 if transposed else padding
            padding = padding + extra * stride if transposed else 0
            x = torch.constant_pad_nd(x, [extra, extra], torch.nan)
            return func(x, weight, bias, [stride], [padding], [dilation], transposed, *others)
        result, sides = super()._compute(name, func, args, kwargs), None
        if name in ("constant_pad_nd", "reflection_pad1d", "replication_pad1d") and x.is_floating_point():
            sides = [max(side, 0) for side in rest[0][:2]]
        elif name == "workbench::snake" and (geometry := geometry_of_call(args)):
            sides = list(geometry.halo)
        if sides:
            result[..., : sides[0]] = result[..., max(result.shape[-1] - sides[1], 0) :] = torch.nan
        return result


def running_layer() -> str:
    if not (modules := running_modules()):
        return "the function itself"
    path = next((path for path, part in modules[-1].named_modules() if part is modules[0]), "")
    return f"{path} ({type(modules[0]).__name__})" if path else type(modules[0]).__name__


def guess_input(model: Callable[[Tensor], Any]) -> Tensor | None:
    """Return an empty input [1, C, 0] that the model's first convolution or embedding would take, or None."""

    def stop_at_the_first_layer(name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "convolution":
            weight, transposed, groups = args[1], args[6], args[8]
            found.append(weight.new_empty(1, len(weight) if transposed else weight.shape[1] * groups, 0))
        if name == "embedding" and not x.is_floating_point():
            found.append(x.new_empty(1, x.shape[1], 0, device=args[0].device))
        if found:
            raise EarlyExit
        return func(*args, **kwargs)

    found: list[Tensor] = []
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_initialized()]:
        for channels, dtype in [(1, torch.float32), *((codebooks, torch.int64) for codebooks in range(1, 33))]:
            x = torch.ones(1, channels, 16, dtype=dtype, device=device)
            with contextlib.suppress(Exception, EarlyExit), intercepting(stop_at_the_first_layer):
                call_model(model, x)
            if found:
                return found[0]
    return None
