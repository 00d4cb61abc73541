"""Says what each of PyTorch's operations does along time. `analysis.py` measures an operation that has no rule here."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from ...kernels._common import cdiv
from ...reasons import decline
from .. import ops
from ..ir import Node, is_node, meta, nodes_in
from ..tracing.functions import (
    CONVOLUTION_ARGUMENTS,
    EXPANDS,
    FILLS,
    POOL_ARGUMENTS,
    RECURRENT,
    RESHAPES,
    arguments,
    is_pointwise,
)
from .attention import ATTENTION, arguments_of
from .shapes import BATCH, Shapes, no_rule

_FRAMEWISE = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda", "data"),
    *("contiguous", "clone", "detach", "where", "masked_fill", "clip", "embedding", "one_hot", "dropout"),
    *(
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "gelu",
        "silu",
        "mish",
        "prelu",
        "relu6",
        "hardtanh",
        "hardswish",
        "softplus",
    ),
    *("complex", "polar", "real", "imag", "view_as_real", "view_as_complex", "multiply", "divide", "subtract"),
    *("radd", "rsub", "rmul", "rdiv", "rtruediv", "truediv", "floordiv", "rpow", "mod", "and", "or", "xor", "invert"),
    *("transpose", "permute", "mT", "T", "t", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("stack", "repeat", "tile"),  # `analysis.py` checks that a framewise operation keeps the rate
}
_NOISE = {"normal", "uniform", *ops.NOISE}
# These work along one axis or more. Each has the position of that argument, and its default, where None is all axes.
_REDUCTIONS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sum", "mean", "var", "std", "prod", "logsumexp", "any", "all"), (1, None)),
    **dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax"), (1, None)),
    **{"norm": (2, None), "linalg_vector_norm": (2, None), "normalize": (2, 1), "sort": (1, -1), "topk": (2, -1)},
}
_ALONG = _REDUCTIONS | {
    **dict.fromkeys(("cat", "concat", "concatenate", "unbind", "select", "narrow", "unfold", "cumsum"), (1, 0)),
    **{"chunk": (2, 0), "split": (2, 0), "glu": (1, -1), "repeat_interleave": (2, None), "flip": (1, None)},
    **dict.fromkeys(("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft"), (2, -1)),
}
NORMS = {"batch_norm": 0, "group_norm": 1, "instance_norm": 2}  # the first of the axes that each normalises over


class Time(NamedTuple):
    """Says which axis of a value is time. A clip of k periods has k · rate + offset time steps.

    The axis is `fold` times as long if other axes were merged into it, as by `reshape(-1, channels)`.
    """

    axis: int
    rate: int
    offset: int
    fold: int = 1


class Reach(NamedTuple):
    """Says which inputs an output depends on, for an operation that gives `up` outputs for every `down` inputs.

    Output j depends on the inputs i for which j · down − before ≤ i · up ≤ j · down + after.
    """

    before: int = 0
    after: int = 0
    up: int = 1
    down: int = 1

    def first(self, output: int) -> int:
        return -((self.before - output * self.down) // self.up)

    def last(self, output: int) -> int:
        return (output * self.down + self.after) // self.up


class Rule(NamedTuple):
    """Describes an operation. `sources` are its operands that have a time axis. The `kind` is one of:

    framewise     each time step is computed alone            reshape      it splits or merges time steps
    shift         a padding or a crop; `details` is a Shift   convolution  `details` has its arguments
    local         it has a bounded reach, and pads for itself. `details` is the fewest inputs that it takes
    attention     causal; `details` is its scale              recurrent    an LSTM, a GRU or a plain RNN
    cumsum        a running total                             noise        a draw for each time step
    arange        the positions themselves                    table        a constant, cut to the clip's length
    head          the clip's first time steps, kept for all of it; `details` is where they end
    overwrite     it assigns to the clip's first time steps; `details` is where they end
    """

    kind: str
    sources: tuple[Node, ...] = ()
    reach: Reach = Reach()
    details: Any = None


class Shift(NamedTuple):
    left: int  # the time steps that are added in front, or cut if this is negative
    right: int = 0  # the most that are added at the end
    mode: str | None = None  # how they are filled, as in `F.pad`; None for a crop
    value: float = 0
    block: Node | None = None  # what is put in front, if it is a tensor
    limit: int | None = None  # a fixed time step at which a crop would end a long clip
    rest: Any = None  # the second argument of a call that does what remains to do on the other axes


def _is_zeros(node: Node) -> bool:
    while meta(node).operation in ("to", "type_as"):
        node = node.args[0]
    return meta(node).operation in FILLS and "zeros" in meta(node).operation


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


def _indexed_axes(index: tuple[Any, ...], ndim: int) -> list[int | None]:
    """Return the axis that each part of a plain index applies to.

    >>> _indexed_axes((0, None, ..., slice(3)), 4)
    [0, None, None, 3]
    """
    taken, axis, axes = sum(part is not None and part is not ... for part in index), 0, list[int | None]()
    for part in index:
        axes.append(None if part is None or part is ... else axis)
        axis += 0 if part is None else ndim - taken if part is ... else 1
    return axes


class Rules:
    """`times` has the time axes of the nodes before the one that is asked about."""

    def __init__(self, shapes: Shapes, times: dict[Node, Time]) -> None:
        self.shapes, self.times = shapes, times

    def constant(self, node: Node, argument: Any) -> Any:
        """Return the value of one of the node's settings, which must not depend on the clip."""
        if self.shapes.depends_on_length(argument) or self.shapes.varies(argument, self.shapes.wider):
            raise no_rule(node)
        return _only(self.shapes.value(argument))

    def rule_for(self, node: Node, sources: list[Node]) -> Rule | None:
        """Return the rule for a node that has a time axis, or an operand with one. Return None if there is none."""
        name = meta(node).operation
        if meta(node).random and name not in (*_NOISE, "module"):
            raise decline("at_random", layer=meta(node).layer)
        if name in _NOISE:
            return Rule("noise", tuple(sources))
        if not sources:
            return self._source(node, name)
        if node.target in (operator.getitem, ops.flatten) and not name:
            return Rule("framewise", tuple(sources))
        if method := self._METHODS.get(name):
            return method(self, node, sources)
        if name in RESHAPES:
            return Rule("reshape", tuple(sources))
        if name in _ALONG and not (name in ("max", "min") and len(nodes_in(node.args)) > 1 and is_node(node.args[1])):
            return self._along(node, sources)
        plain = name.strip("_")
        is_framewise = plain in (*_FRAMEWISE, *EXPANDS, "max", "min") or (plain.isidentifier() and is_pointwise(plain))
        return Rule("framewise", tuple(sources)) if is_framewise else None

    def _source(self, node: Node, name: str) -> Rule:
        if name in (*FILLS, *EXPANDS):
            return Rule("framewise")
        if name == "arange":
            names = ("end",) if len(node.args) == 1 and "end" not in node.kwargs else ("start", "end", "step")
            given = arguments(node.args, node.kwargs, names, start=0, step=1)
            return Rule("arange", details=[self.constant(node, given[key]) for key in ("start", "step")])
        if name == "__getitem__" and node.args[0] not in self.shapes.signals:
            index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            cut = [at for at, part in enumerate(index) if self.shapes.varies(part, self.shapes.longer)]
            if len(cut) == 1 and isinstance(part := index[cut[0]], slice) and part.step is None:
                whole = (*index[: cut[0]], slice(self.constant(node, part.start), None), *index[cut[0] + 1 :])
                return Rule("table", details=whole)
        if name == "linspace":
            raise decline("uses_length", layer=meta(node).layer)
        raise no_rule(node)

    def _across(self, node: Node, sources: list[Node], axes: Callable[[int], Any], refuse: bool = False) -> Rule:
        """Return the rule for an operation that mixes `axes(ndim)` of its operands: neither time nor the batch."""
        for source in sources:
            ndim = len(self.shapes.shape(source))
            mixed = {axis % ndim for axis in axes(ndim)}
            if self.times[source].axis in mixed and refuse:
                raise decline("whole_clip", layer=meta(node).layer)
            if mixed & {self.times[source].axis, *self.shapes.changing_axes(source, self.shapes.wider)}:
                raise no_rule(node)
        return Rule("framewise", tuple(sources))

    def _along(self, node: Node, sources: list[Node]) -> Rule | None:
        name, time, (at, default) = meta(node).operation, self.times[sources[0]], _ALONG[meta(node).operation]
        keys = [key for key in ("dim", "dims", "axis", "dimension") if key in node.kwargs]
        dim = self.constant(node, node.kwargs[keys[0]] if keys else node.args[at] if len(node.args) > at else default)
        dim = node.args[1:] if name == "flip" and len(node.args) > 2 else dim
        ndim = len(self.shapes.shape(sources[0]))
        axes = range(ndim) if dim is None or isinstance(dim, bool) else dim if isinstance(dim, tuple | list) else [dim]
        if [axis % ndim for axis in axes] == [time.axis] and time.fold == 1:
            if name == "cumsum":
                return Rule("cumsum", tuple(sources))
            if name.startswith(("cat", "concat")) and len(sources) == 1:
                return self._joined(node, sources[0], time.axis)
            if name == "unfold" and len(node.args) == 4:
                size, step = self.constant(node, node.args[2:])
                return Rule("local", tuple(sources), Reach(0, size - 1, 1, step), size)
            times = self.constant(node, node.args[1]) if name == "repeat_interleave" and node.args[1:] else None
            if type(times) is int:
                return Rule("local", tuple(sources), Reach(times - 1, 0, times), 1)
            if name == "narrow" and len(node.args) == 4 and (start := self.constant(node, node.args[2])) >= 0:
                return Rule("shift", tuple(sources), details=Shift(-start))
        return self._across(node, sources, lambda _: axes, refuse=name in _REDUCTIONS)

    def _joined(self, node: Node, x: Node, axis: int) -> Rule:
        """Treat a concatenation along time as a padding."""
        parts = [each for each in node.args[0] if self.shapes.shape(each) != (0,)]  # as a KV cache starts
        front, back = parts[: parts.index(x)], parts[parts.index(x) + 1 :]
        if len(front) > 1 or not all(map(_is_zeros, back)):
            raise no_rule(node)
        left, right = (sum(self.shapes.shape(part)[axis] for part in side) for side in (front, back))
        block = None if all(map(_is_zeros, front)) else front[0]
        return Rule("shift", (x,), details=Shift(left, right, "constant", block=block))

    def _linear(self, node: Node, sources: list[Node]) -> Rule:
        return self._across(node, sources, lambda _: [-1])

    def _product(self, node: Node, sources: list[Node]) -> Rule:
        """It sums over the first operand's last axis, and the second's last but one, or for `cdist` its last."""
        for source in sources:
            is_first = source is node.args[0] or meta(node).operation == "cdist" or len(self.shapes.shape(source)) < 2
            self._across(node, [source], lambda _, axis=-1 if is_first else -2: [axis], refuse=True)  # type: ignore[misc]
        return Rule("framewise", tuple(sources))

    def _layer_norm(self, node: Node, sources: list[Node]) -> Rule:
        shape = self.shapes.value(arguments(node.args, node.kwargs, ("input", "normalized_shape"))["normalized_shape"])
        return self._across(node, sources, lambda _: range(-len(shape), 0), refuse=True)

    def _norm(self, node: Node, sources: list[Node]) -> Rule:
        """A batch norm and an instance norm are framewise if they use their running statistics."""
        name = meta(node).operation
        if name == "group_norm" or node.kwargs.get("use_input_stats") or node.kwargs.get("training"):
            return self._across(node, sources, lambda ndim: range(NORMS[name], ndim), refuse=True)
        return Rule("framewise", tuple(sources))

    def _whole_clip(self, node: Node, sources: list[Node]) -> Rule:
        return self._across(node, sources, lambda _: [-1], refuse=True)

    def _indexed(self, node: Node, sources: list[Node]) -> Rule:
        x, index = node.args[:2]
        index = index if isinstance(index, tuple) else (index,)
        if x not in self.times and meta(node).operation == "__getitem__":  # it looks each time step up in a table
            return Rule("framewise", tuple(sources))
        is_gather = any(isinstance(part, list) or (is_node(part) and not self.shapes.is_size(part)) for part in index)
        if is_gather or x not in self.times:
            raise no_rule(node)
        axes, time = _indexed_axes(index, len(self.shapes.shape(x))), self.times[x]
        for part, axis in zip(index, axes, strict=True):
            if part != slice(None) and axis in self.shapes.changing_axes(x, self.shapes.wider):
                raise no_rule(node)
        if time.axis not in axes or (part := index[at := axes.index(time.axis)]) == slice(None):
            return Rule("framewise", tuple(sources))
        if not isinstance(part, slice):
            part = slice(at_step := self.constant(node, part), at_step + 1)
        start, step = self.constant(node, (part.start or 0, part.step or 1))
        stop, longer = (self.shapes.value(part.stop, run) for run in (self.shapes.base, self.shapes.longer))
        is_head = stop is not None and 0 < stop == longer <= self.shapes.shape(x)[time.axis]
        if start < 0 or time.fold > 1 or (is_head and (start >= stop or step > 1)):
            raise no_rule(node)
        if meta(node).operation == "__setitem__":
            if not is_head or sources != [x]:
                raise no_rule(node)
            return Rule("overwrite", (x,), details=stop)
        if is_head:
            return Rule("head", (x,), details=stop)
        if step > 1:
            return Rule("local", (x,), Reach(-start, start, 1, step), start + 1)
        rest = (*index[:at], slice(None), *index[at + 1 :])
        is_crop_only = all(each is ... or each == slice(None) for each in rest)
        limit = int(stop) if stop is not None and 0 <= stop == longer else None
        return Rule("shift", (x,), details=Shift(-int(start), rest=None if is_crop_only else rest, limit=limit))

    def _pad(self, node: Node, sources: list[Node]) -> Rule:
        given = arguments(node.args, node.kwargs, ("input", "pad", "mode", "value"), mode="constant", value=None)
        time, sides = self.times[sources[0]], list(given["pad"])
        at = 2 * (len(self.shapes.shape(node)) - 1 - time.axis)
        if at >= len(sides):
            return self._across(node, sources, lambda _: range(-len(sides) // 2, 0))
        if given["mode"] == "circular" or time.fold > 1:
            raise no_rule(node)
        left, right = self.constant(node, sides[at]), self.shapes.value(sides[at + 1])
        right += time.rate * self.shapes.depends_on_length(sides[at + 1])  # it may complete the last period
        sides[at : at + 2] = 0, 0
        rest = [int(each) for each in self.constant(node, sides)]
        value, mode = self.constant(node, given["value"]) or 0, given["mode"] if max(left, right) > 0 else None
        shift = Shift(int(left), int(right), mode, value, rest=rest if any(rest) else None)
        return Rule("shift", tuple(sources), details=shift)

    def _filter(
        self, node: Node, sources: list[Node], names: tuple[str, ...], **defaults: Any
    ) -> dict[str, Any] | None:
        """Return the settings of an operation on its first operand's last axis, or None if that is not time."""
        given = arguments(node.args, node.kwargs, names, **defaults)
        time, last = self.times[sources[0]], len(self.shapes.shape(sources[0])) - 1
        if sources != [given.pop("input")] or time.axis != last or time.fold > 1:
            return None
        is_tensor = {key: is_node(value) and not self.shapes.is_size(value) for key, value in given.items()}
        return {key: value if is_tensor[key] else self.constant(node, value) for key, value in given.items()}

    def _convolution(self, node: Node, sources: list[Node]) -> Rule | None:
        defaults = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        given = self._filter(node, sources, CONVOLUTION_ARGUMENTS[meta(node).operation], **defaults)
        if given is None or len(self.shapes.shape(node)) != 3:
            return None
        stride, padding = int(given["stride"]), given["padding"]
        span = int(given["dilation"]) * (self.shapes.shape(given["weight"])[2] - 1) + 1
        padding = (span - 1) // 2 if padding == "same" else 0 if padding == "valid" else int(padding)
        if meta(node).operation == "conv1d":
            return Rule("convolution", tuple(sources), Reach(padding, span - 1 - padding, 1, stride), given)
        given["output_padding"] = max(stride - span, 0)  # so that each input gives a whole stride of outputs
        return Rule("convolution", tuple(sources), Reach(max(span, stride) - 1 - padding, padding, stride), given)

    def _pool(self, node: Node, sources: list[Node]) -> Rule | None:
        given = self._filter(node, sources, POOL_ARGUMENTS[meta(node).operation], stride=None, padding=0, dilation=1)
        if given is None:
            return None
        span, padding = given["dilation"] * (given["kernel_size"] - 1) + 1, given["padding"]
        reach = Reach(padding, span - 1 - padding, 1, given["stride"] or given["kernel_size"])
        return Rule("local", tuple(sources), reach, max(span - 2 * padding, 1))

    def _filter_2d(self, node: Node, sources: list[Node]) -> Rule | None:
        name, time, ndim = meta(node).operation, self.times[sources[0]], len(self.shapes.shape(node))
        names = {**POOL_ARGUMENTS, **CONVOLUTION_ARGUMENTS}[name.replace("2d", "1d")]
        given = arguments(node.args, node.kwargs, names, stride=None, padding=0, dilation=1)
        if sources != [given["input"]] or ndim != 4 or time.axis < 2 or isinstance(given["padding"], str):
            return None

        def along_time(key: str) -> Any:
            value = self.constant(node, given[key])
            return value[time.axis - 2] if isinstance(value, tuple | list) and value else value

        width = along_time("kernel_size") if "pool" in name else self.shapes.shape(given["weight"])[time.axis]
        span, padding = along_time("dilation") * (width - 1) + 1, along_time("padding")
        stride = along_time("stride") or (width if "pool" in name else 1)
        if name == "conv_transpose2d":
            reach = Reach(max(span, stride) - 1 - padding, padding, stride)
            return Rule("local", tuple(sources), reach, max(cdiv(2 * padding + 1 - span, stride), 0) + 1)
        return Rule("local", tuple(sources), Reach(padding, span - 1 - padding, 1, stride), max(span - 2 * padding, 1))

    def _interpolate(self, node: Node, sources: list[Node]) -> Rule | None:
        source, shapes = self.times[sources[0]], self.shapes
        if source.axis != 2 or source.fold > 1 or len(shapes.shape(node)) != 3 or node.kwargs["mode"] == "area":
            return None
        rate = shapes.shape(node, shapes.longer)[2] - shapes.shape(node)[2]
        factor = self.constant(node, node.kwargs["scale_factor"])
        up, down = Fraction(factor or Fraction(rate, source.rate)).limit_denominator(1 << 12).as_integer_ratio()
        if not up:  # the period is too short, which measuring will find
            return None
        is_sized = node.kwargs["size"] is not None or node.kwargs["recompute_scale_factor"]
        sizes = [(shapes.shape(node, run)[2], shapes.shape(sources[0], run)[2]) for run in shapes.others]
        is_scaled = all(ours * down == theirs * up for ours, theirs in sizes)
        if node.kwargs["align_corners"] or (is_sized and not is_scaled):
            raise decline("uses_length", layer=meta(node).layer)
        if node.kwargs["mode"] == "linear":
            return Rule("local", tuple(sources), Reach(2 * up - 1 - (up + down) // 2, (up + down) // 2, up, down), down)
        after = down // 2 if node.kwargs["mode"] == "nearest-exact" else 0
        return Rule("local", tuple(sources), Reach(up - 1, after, up, down), down)

    def _stft(self, node: Node, sources: list[Node]) -> Rule | None:
        names, is_inverse = (
            ("input", "n_fft", "hop_length", "win_length", "window", "center"),
            meta(node).operation == "istft",
        )
        given = self._filter(node, sources, names, hop_length=None, center=True)
        if given is None or given.get("length") is not None or given.get("pad_mode") == "circular":
            return None
        size = given["n_fft"]
        hop, half = given["hop_length"] or size // 4, size // 2 * given["center"]
        if is_inverse:
            return Rule("local", tuple(sources), Reach(size - 1 - half, half, hop), 2)
        # Reflection reads one sample beyond the first frame.
        return Rule("local", tuple(sources), Reach(half, max(size - 1 - half, half), 1, hop), size - half + 1)

    def _snake(self, node: Node, sources: list[Node]) -> Rule:
        geometry = node.args[3].geometry(self.shapes.value(node.args[2]))
        return (
            Rule("local", tuple(sources), Reach(*geometry.halo), 1) if geometry else Rule("framewise", tuple(sources))
        )

    def _recurrent(self, node: Node, sources: list[Node]) -> Rule:
        if len(node.args) != 9 or sources != [node.args[0]]:
            raise no_rule(node)
        *_, is_bidirectional, batch_first = node.args
        if self.times[sources[0]].axis != int(batch_first):
            raise no_rule(node)
        if is_bidirectional or any(item.args[1] for parts in node.users for item in parts.users):  # or its last state
            raise decline("whole_clip", layer=meta(node).layer)
        return Rule("recurrent", tuple(sources), details=1)

    def _attention(self, node: Node, sources: list[Node]) -> Rule:
        query, key, value = signals = [arguments_of(node)[name] for name in ("query", "key", "value")]
        shape = self.shapes.shape(query)
        if not any(self.times.get(each, Time(-1, 0, 0)).axis == len(shape) - 2 for each in (key, value)):
            if arguments_of(node)["is_causal"]:
                raise no_rule(node)
            return self._across(node, sources, lambda _: [-1])
        is_plain = all(self.times.get(each) == self.times[key]._replace(fold=1) for each in signals)
        batched = all(self.shapes.changing_axes(each, self.shapes.wider) == [0] for each in signals)
        same_heads = self.shapes.shape(key)[:-1] == self.shapes.shape(value)[:-1]
        if not (is_plain and batched and same_heads and shape[0] == BATCH and len(shape) <= 4):
            raise no_rule(node)
        scale = arguments_of(node)["scale"]
        if self.shapes.depends_on_length(scale):
            raise decline("uses_length", layer=meta(node).layer)
        return Rule(
            "attention", tuple(signals), details=shape[-1] ** -0.5 if scale is None else self.shapes.value(scale)
        )

    _METHODS: dict[str, Callable[..., Rule | None]] = {  # noqa: RUF012
        **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "cdist"), _product),
        **dict.fromkeys(NORMS, _norm),
        **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_max_pool1d"), _whole_clip),
        **dict.fromkeys(("__getitem__", "__setitem__"), _indexed),
        **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
        **dict.fromkeys(("stft", "istft"), _stft),
        **dict.fromkeys(CONVOLUTION_ARGUMENTS, _convolution),
        **dict.fromkeys(POOL_ARGUMENTS, _pool),
        **dict.fromkeys(("conv2d", "conv_transpose2d", "avg_pool2d", "max_pool2d"), _filter_2d),
        **dict.fromkeys(RECURRENT, _recurrent),
        **{"linear": _linear, "pad": _pad, "interpolate": _interpolate, "snake": _snake, ATTENTION: _attention},
    }
