"""Records PyTorch's operations as nodes, through a `TorchFunctionMode`.

Convolutions, which are most of the work, are skipped and return zeros, since the graph never depends on values. Every
other operation really runs, so it can be recorded without any rule of ours for its output shape.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.fx.node import map_arg

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...reasons import Declined, Reason
from .. import ops
from ..cuda_graphs import global_settings
from ..generators import PrivateDraws
from ..guards.reads import Reads
from ..guards.watcher import Obstacle
from ..ir import (
    Example,
    Graph,
    Meta,
    Node,
    example,
    expect,
    is_plain,
    leaves,
    map_leaves,
    meta,
    nodes_in,
    tensors_in,
    versions_of,
)
from ..syncs import UPLOAD, watching_syncs
from . import functions
from .sizes import Symbolic, symbolic, value_of

_MAX_LITERAL = 4096  # elements. A larger result of constants stays a node, which keeps the layout of a view


def failure_of(layer: str, error: Exception) -> Reason:
    return Reason("trace_failed", (runtime.describe(error),), layer)


class Unrecordable(Exception):
    """Ends the recording of the innermost submodule. The graph calls that submodule instead, if it can."""

    def __init__(self, code: str, *details: object) -> None:
        self.reason = Reason(code, details)


class Opaque:
    """Replaces an object, such as a KV cache, that an unrecorded submodule returns. It may be dropped, but not read."""

    def __init__(self, abort: Callable[[], NoReturn]) -> None:
        self.abort = abort

    def _read(self, *arguments: object) -> NoReturn:
        self.abort()

    __getattr__ = __getitem__ = __len__ = __bool__ = __eq__ = __call__ = _read


def _storages(tensors: list[Tensor]) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class Aliases:
    """Groups the tensors that share memory, or that would at another shape, where `reshape` returns a view."""

    def __init__(self) -> None:
        self._groups: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()  # by storage

    def groups_of(self, tensors: list[Tensor]) -> set[object]:
        return {self._groups.setdefault(storage, object()) for storage in _storages(tensors)}

    def join(self, source: Tensor, result: Tensor) -> None:
        for group in self.groups_of([source]):
            self._groups.update(dict.fromkeys(_storages([result]), group))


class _Draws(PrivateDraws):
    """Also reports each tensor that is made from Python's numbers. A function mode misses `torch.FloatTensor(...)`."""

    def __init__(self, on_literal: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._on_literal = weakref.WeakMethod(on_literal)

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super()._dispatch(operator, args, kwargs)
        if operator is torch.ops.aten.lift_fresh.default:
            self._on_literal()(result)  # type: ignore[misc]
        return result


class Progress(NamedTuple):
    """Counts the events of a trace so far. Comparing two snapshots shows what an operation or a submodule did."""

    nodes: int
    writes: int
    draws: int
    syncs: int  # waits for the GPU
    host_operations: int  # other operations that a CUDA graph cannot hold
    exposures: int  # times that a tensor's memory was handed to code outside PyTorch
    queries: int  # reads of PyTorch's settings
    capture_checks: int  # calls of `is_current_stream_capturing`


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, device: torch.device, reads: Reads) -> None:
        super().__init__()
        self.graph, self.device, self.reads, self.settings = Graph(), device, reads, global_settings()
        self.draws, self.aliases, self._had_gradients = _Draws(self._literal), Aliases(), torch.is_grad_enabled()
        self._literals: set[Node] = set()  # the constants that depend on no weight, so that their values may be read
        self.numbers: list[Symbolic] = []
        self.on_cpu: dict[Node, Node] = {}  # the CPU copy of each 0-d tensor computed from sizes and constants
        self._numbers: dict[Node, Node] = {}  # of some of those, the value as a number
        self.read_only: set[object] = set()  # the groups of aliases that weights and inputs are in
        self.unusable: dict[int, tuple[str, str]] = {}  # by a tensor's id: its name, and why no graph can hold it
        self.flags_read: list[Tensor] = []  # the model's tensors whose `requires_grad` was read
        self.failure: Reason | None = None  # kept, in case the model catches the exception
        self._sources: dict[int, tuple[weakref.ref[Tensor], Node | None]] = {}  # None if a view of it was modified
        self._layer, self._recording, self._busy = "", True, False
        self._recoverable = False  # whether the graph could call the running submodule, instead of its operations
        self._syncs = self._host_operations = self._exposures = 0
        self._written: list[object] = []  # for each in-place write, the alias group written to
        self._size_nodes: dict[tuple[object, ...], Node] = {}  # the nodes that read, compute or guard sizes, by call

    def progress(self) -> Progress:
        counts = self.draws.count, self._syncs, self._host_operations, self._exposures, len(self.reads.queries)
        return Progress(len(self.graph.fx.nodes), len(self._written), *counts, self.reads.capture_checks)

    def erase_since(self, before: Progress) -> None:
        self._size_nodes.clear()
        for _ in range(len(self.graph.fx.nodes) - before.nodes):
            self.graph.fx.erase_node(next(iter(reversed(self.graph.fx.nodes))))

    # Failing

    def abort(self, reason: Reason) -> NoReturn:
        self.failure = self.failure or reason._replace(layer=self._layer)
        raise Declined(self.failure)

    def _give_up(self, reason: Reason) -> None:
        if not self._recoverable:
            self.abort(reason)
        self._recording = False

    def report(self, reason: Reason, obstacle: Obstacle) -> None:
        """Handle a line that a graph cannot record. Unless it has a side effect, a submodule node may still run it."""
        if obstacle is Obstacle.EFFECT:
            self.abort(reason)
        self._host_operations += obstacle is Obstacle.HOST
        self._exposures += obstacle is Obstacle.HOST  # an extension
        if self._recording and not self._busy:
            self._give_up(reason)

    def settings_changed(self) -> bool:
        return global_settings() != self.settings or (torch.is_grad_enabled() and not self._had_gradients)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Enclose what the tracer itself does with tensors, which is not recorded."""
        before, self._busy = self._busy, True
        try:
            yield
        except Unrecordable as unrecordable:
            self._give_up(unrecordable.reason)
        finally:
            self._busy = before

    # Values and their nodes

    def track(self, tensor: Tensor, node: Node | None) -> None:
        self._sources[id(tensor)] = weakref.ref(tensor), node

    def node_of(self, leaf: Any) -> Any:
        """Return the node that computes a tensor or a symbolic size. A plain value stands for itself."""
        if isinstance(leaf, Symbolic):
            return leaf.source
        if is_plain(leaf):
            return value_of(leaf)
        if not isinstance(leaf, Tensor):
            raise Unrecordable("passes_object", type(leaf).__name__)
        reference, node = self._sources.get(id(leaf), (None, None))
        if reference is None or reference() is not leaf:
            if id(leaf) in self.unusable:
                raise Unrecordable("unusual_weight", *self.unusable[id(leaf)])
            raise Unrecordable("unknown_tensor")
        if node is None:
            raise Unrecordable("writes_view")
        return node

    def nodes_of(self, value: Any, keep_sizes: bool = False) -> Any:
        """Apply `node_of` to arguments. fx turns a torch.Size into a tuple, so with `keep_sizes` a node rebuilds it."""

        def convert(leaf: Any) -> Any:
            is_size = type(leaf) is torch.Size
            return self._call(torch.Size, tuple(map(self.node_of, leaf))) if is_size else self.node_of(leaf)

        return map_leaves(convert, value, sizes_are_leaves=keep_sizes)

    def _add(self, target: Any, args: Any, kwargs: Any, info: Meta) -> Node:
        info.layer = self._layer
        return self.graph.add("call_function", target, args, kwargs, info.operation, info)

    def _call(self, target: Any, *args: Any, **known: Any) -> Node:
        return self.graph.call(target, *args, layer=self._layer, **known)

    def _call_once(self, target: Any, *args: Any, **known: Any) -> Node:
        """Add a call that reads, computes or guards a size, unless the graph has it. Layers repeat these often."""
        if (key := (target, *map(repr, args))) not in self._size_nodes:
            self._size_nodes[key] = self._call(target, *args, **known)
        return self._size_nodes[key]

    def _guard(self, node: Node, expected: object) -> None:
        self._call_once(expect, node, expected, static=False, required=True, needs_host=meta(node).needs_host)

    def number(self, function: Callable[..., Any], *operands: Any) -> Any:
        value = function(*map(value_of, operands))
        if not self._recording:
            return value
        return symbolic(self, self._call_once(function, *map(self.node_of, operands), example=value))

    def branch(self, function: Callable[..., Any], *operands: Any) -> bool:
        if isinstance(result := self.number(function, *operands), Symbolic):
            self._guard(result.source, result.value)
        return value_of(result)

    def specialise(self, number: Symbolic) -> Any:
        if self._recoverable:
            self._recording = False  # a submodule call works at every size, but a guard allows only this size
        elif self._recording:
            self._guard(number.source, number.value)
        return number.value

    def _bind(self, node: Node, result: Any) -> Any:
        """Track what the node returned, and return that for the model. The parts of a container get a node each."""
        info = meta(node)
        if isinstance(result, Tensor):
            if type(result) not in PLAIN_TENSORS or result.layout != torch.strided or result.is_nested:
                raise Unrecordable("unusual_result")
            info.example = Example.of(result)
            self.track(result, node)
            return result
        parts, assemble = torch_internals.flatten(result)
        flat = self._call(ops.flatten, node, ops.structure(parts), required=info.required, needs_host=info.needs_host)
        for index, part in enumerate(parts):
            if isinstance(part, Tensor) or ops.is_number(part):
                item = self._call(operator.getitem, flat, index, needs_host=info.needs_host)
                meta(item).example = None if isinstance(part, Tensor) else part
                parts[index] = self._bind(item, self.alias(part)) if isinstance(part, Tensor) else symbolic(self, item)
            elif not is_plain(part):
                parts[index] = Opaque(functools.partial(self.abort, Reason("reads_object", (type(part).__name__,))))
        return assemble(parts)

    # Operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and functions.name_of(func) not in functions.METADATA:
            with torch.inference_mode(False), torch.no_grad():  # inference tensors have no version counter
                return self.__torch_function__(func, types, args, kwargs)
        if self._busy or self.reads.is_importing:
            return func(*args, **kwargs)
        name, given = functions.name_of(func), leaves((args, kwargs))
        plain = map_leaves(value_of, (args, kwargs)) if any(isinstance(x, Symbolic) for x in given) else (args, kwargs)
        if any(isinstance(leaf, torch.Generator) for leaf in given):
            self.abort(Reason("own_generator", (f"in {name}",)))
        written = tensors_in(functions.written_by(name, args, kwargs))
        if written:
            if not self.read_only.isdisjoint(groups := self.aliases.groups_of(written)):
                self.abort(Reason("writes_input"))
            self._written += groups
        self._exposures += name in functions.EXPOSE_MEMORY
        if name == "requires_grad" and isinstance(args[0], nn.Parameter):
            self.flags_read.append(args[0])
        if name in functions.METADATA or (name == "type" and len(given) == 1):
            return func(*plain[0], **plain[1])

        results: list[Any] = []
        if self._recording:
            with self._own_work():
                return self._record(func, name, args, kwargs, plain, written, results)
        return results[0] if results else self._run(func, *plain)

    def alias(self, tensor: Tensor) -> Tensor:
        """Return another object for the same tensor, which can then be tracked as another node."""
        return tensor.detach()

    def skipped(self, name: str, args: Any, kwargs: Any) -> Any:
        """Describe a call, with its result's `shape` and `dtype`, if it is a convolution that need not run."""
        return functions.convolution(name, args, kwargs, self.device)

    def zeros(self, like: Tensor | tuple[int, ...], dtype: torch.dtype, sources: list[Tensor]) -> Tensor:
        """Return the result of a skipped operation on `sources`: zeros of a shape, or in the layout of a tensor."""
        if isinstance(like, Tensor):
            return torch.zeros_like(like, dtype=dtype)
        return torch.zeros(like, dtype=dtype, device=self.device)

    def _count_sync(self, operator_name: str) -> None:
        self._syncs += 1
        self._host_operations += operator_name == UPLOAD

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operation. Note whether it needed the host, and whether its result may be a view."""
        try:
            with watching_syncs(self._count_sync) if self.device.type == "cuda" else contextlib.nullcontext():
                result = func(*args, **kwargs)
        except Exception as error:  # if the model catches it, that is a branch which no guard describes
            if self._recording and not self._recoverable:
                self.failure = self.failure or failure_of(self._layer, error)
            self._recording = False
            raise
        given = tensors_in((args, kwargs))
        if functions.may_return_a_view(functions.name_of(func), kwargs):
            self.aliases.join(given[0], result)
        # A GPU kernel takes a 0-d CPU tensor by value, which a CUDA graph can hold.
        elsewhere = [t for t in (*given, *tensors_in(result)) if t.device != self.device]
        self._host_operations += any(t.ndim or not t.is_cpu for t in elsewhere)
        return result

    def _record(
        self, func: Any, name: str, args: Any, kwargs: Any, plain: Any, written: list[Tensor], results: list[Any]
    ) -> Any:
        """Run an operation and add its node. `plain` has its arguments with numbers in place of symbolic sizes.

        The result also goes into `results`, so that the operation does not run twice if it is unrecordable.
        """
        # `x.new(size)` would read a plain tuple as data.
        node_args, node_kwargs = self.nodes_of((args, kwargs), keep_sizes=name == "new")
        first = node_args[0] if node_args and isinstance(args[0], Tensor) else None
        if first and name in functions.SIZES:
            return func(*plain[0], **plain[1]) if meta(first).static else self._size(name, first, *args[1:], **kwargs)
        if first in self.on_cpu and name in functions.TO_NUMBER:
            return functions.TO_NUMBER[name](self._number_of(args[0]))
        if first and name in ("pad", "__getitem__"):
            rest = map_leaves(self._size_from_tensor, (args[1:], kwargs))
            node_args, node_kwargs = self.nodes_of(((args[0], *rest[0]), rest[1]))
            plain = map_leaves(value_of, ((args[0], *rest[0]), rest[1]))
        if name.startswith(("empty", "new_empty")):
            raise Unrecordable("uninitialised")

        tensors, before = tensors_in(plain), self.progress()
        versions, convolution = versions_of(tensors), self.skipped(name, node_args, node_kwargs)
        if convolution:
            results.append(self.zeros(convolution.shape, convolution.dtype, tensors))
        else:
            results.append(self._run(func, *plain))
        result, now = results[0], self.progress()
        if not tensors and not tensors_in(result):  # such as torch.device(...)
            map_leaves(lambda leaf: isinstance(leaf, Symbolic) and self.specialise(leaf), (args, kwargs))
            return result
        if self.settings_changed():
            raise Unrecordable("changes_settings")
        random = now.draws > before.draws
        is_noise = random and name in ops.NOISE and result.device == self.device  # a CUDA graph reads it from a buffer
        uses_host = now.syncs > before.syncs or now.host_operations > before.host_operations
        info = Meta(name, random=random, required=random, needs_host=uses_host or (random and not is_noise))
        does_nothing = first and result is args[0] and not random and name in functions.MAY_DO_NOTHING
        if does_nothing and not functions.may_return_a_view(name, kwargs):
            return result
        if written:
            self._check_in_place(name, written, args, kwargs)
            info.operation = functions.out_of_place(name)
            self._bind(self._add(ops.out_of_place(func), node_args, node_kwargs, info), args[0])
            return result
        sources = nodes_in((node_args, node_kwargs))
        is_literal = self._literals.issuperset(sources) and not random and not self.keeps_node(name, result)
        if not isinstance(result, Tensor | tuple | list) or not all(isinstance(x, Tensor) for x in _parts(result)):
            raise Unrecordable("reads_values") if name in functions.READS else Unrecordable("unknown_result", name)
        if versions_of(tensors) != versions:
            raise Unrecordable("in_place", name)
        if is_literal and (not sources or all(each.numel() <= _MAX_LITERAL for each in _parts(result))):
            for each in _parts(result):
                self._constant(each)
            return result
        uploads = name in ("to", "cuda") and isinstance(result, Tensor) and result.device == self.device
        info.static = not random and (uploads or not info.needs_host) and all(meta(each).static for each in sources)
        target = ops.drawing(func) if is_noise else ops.reading(name) if functions.is_property(func) else func
        node = self._add(target, node_args, node_kwargs, info)
        result = self._bind(node, next((self.alias(each) for each in tensors if each is result), result))
        self._mirror_on_cpu(node, result)
        return result

    def keeps_node(self, name: str, result: Any) -> bool:
        """Return whether an operation on constants alone is recorded, and not replaced by its result."""
        return False

    def may_be_constant(self, literal: Tensor) -> bool:
        """Return False for a tensor that shares the memory of an array, which may change later."""
        return literal.untyped_storage().resizable()

    def _literal(self, tensor: Tensor) -> None:
        if self._recording and not self._busy and not self.reads.is_importing:
            with self._own_work():
                if self.may_be_constant(tensor):
                    self._constant(tensor)
                else:
                    self._exposures += 1

    def _constant(self, tensor: Tensor) -> None:
        self.track(tensor, node := self.graph.constant(tensor.clone()))
        self._literals.add(node)
        if not tensor.ndim:
            self.on_cpu[node] = self.graph.constant(tensor.to("cpu", copy=True))
            meta(node).scalar = tensor.item()

    def _size(self, name: str, x: Node, dim: Any = None) -> Any:
        """Return the symbolic result of one of `functions.SIZES`. The number of axes is guarded instead."""

        def read(function: Callable[..., int], value: int, *axis: int) -> Any:
            elsewhere = example(x).device != self.device
            return symbolic(self, self._call_once(function, x, *axis, example=value, needs_host=elsewhere))

        shape = example(x).shape
        if name in ("ndim", "dim", "ndimension") or (dim is None and name != "__len__"):
            self._guard(read(Tensor.dim, len(shape)).source, len(shape))
        if name in ("ndim", "dim", "ndimension"):
            return len(shape)
        if dim is not None or name == "__len__":
            return read(Tensor.size, shape[axis := operator.index(dim or 0)], axis)
        sizes = [read(Tensor.size, size, axis) for axis, size in enumerate(shape)]
        return torch.Size(sizes) if name in ("shape", "size") else functools.reduce(operator.mul, sizes, 1)

    def _check_in_place(self, name: str, written: list[Tensor], args: Any, kwargs: Any) -> None:
        """Allow a write to the first argument alone. The graph computes a new tensor, so older views become invalid."""
        if len(written) != 1 or written[0] is not args[0] or "out" in kwargs or name == "__set__":
            raise Unrecordable("in_place", name)
        group = self.aliases.groups_of(written)
        for reference, _ in list(self._sources.values()):
            if type(other := reference()) is Tensor and self.aliases.groups_of([other]) == group:
                self.track(other, None)

    # A model may compute sizes in 0-d tensors. On a GPU, reading one back would wait for all earlier kernels, so the
    # graph computes them on the CPU as well.

    def _mirror_on_cpu(self, node: Node, result: Any) -> None:
        info = meta(node)
        if not isinstance(info.example, Example) or info.example.shape or info.random:
            return
        tensors = [each for each in node.all_input_nodes if isinstance(example(each), Example)]
        given = leaves((node.args, node.kwargs))
        moves = info.operation == "cuda" or any(isinstance(leaf, str | torch.device) for leaf in given)
        if tensors and all(each in self.on_cpu for each in tensors) and not moves:
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: self.on_cpu.get(each, each))
            static = all(meta(each).static for each in nodes_in((args, kwargs)))
            self.on_cpu[node] = self._add(node.target, args, kwargs, Meta(static=static))
            info.scalar = result.item() if static else None
            if call := functions.on_numbers(node):  # an operator on tensors takes ten times as long
                operands = map_arg(call[1:], lambda each: self._item_of(each) if each in tensors else each)
                self._numbers[node] = self._call(call[0], *operands, example=result.item())

    def _item_of(self, node: Node) -> Node:
        """Return the node that computes the value of a 0-d tensor as a number."""
        return self._numbers.get(node) or self._call_once(Tensor.item, self.on_cpu[node])

    def _number_of(self, tensor: Tensor) -> Any:
        meta(node := self._item_of(self.node_of(tensor))).example = tensor.item()
        return symbolic(self, node)

    def _size_from_tensor(self, leaf: Any) -> Any:
        is_size = isinstance(leaf, Tensor) and leaf.dtype == torch.int64 and self.node_of(leaf) in self.on_cpu
        return self._number_of(leaf) if is_size else leaf


def _parts(result: Any) -> Any:
    return [result] if isinstance(result, Tensor) else result
