"""Records PyTorch's operations as nodes, through a `TorchFunctionMode`.

Convolutions, which are most of the work, return zeros: the graph never depends on values. Everything else really runs,
so any operation can be recorded without our knowing it.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...runtime import Unsupported
from .._common.cuda_graphs import backend_flags
from .._common.generators import PrivateDraws
from .._common.reads import Reads
from .._common.watcher import Obstacle
from . import operations, regions, steps
from .graph import Example, Node, constant, derived, expect, is_plain, leaves, map_leaves, nodes_in
from .isolation import SideEffect
from .sizes import Symbolic, symbolic, value_of

MOVE_OUT = "do that outside the call to have it traced"
MOVE_IN = "move that code into a submodule with no convolution to have the rest traced"


class TraceError(Unsupported):
    """The model or its graph raised, which may be the input's fault."""


def failed(layer: str, error: Exception) -> TraceError:
    return TraceError(f"tracing {layer or 'it'} failed ({runtime.describe(error)}); {MOVE_IN}")


class Unrecordable(Exception):
    """Ends the recording of the innermost submodule."""


class Opaque:
    """Replaces an object, such as a KV cache, that an unrecorded submodule returns. It may be dropped, but not read."""

    def __init__(self, abort: Callable[[], NoReturn]) -> None:
        self.abort = abort

    def _read(self, *arguments: object) -> NoReturn:
        self.abort()

    __getattr__ = __getitem__ = __len__ = __bool__ = __eq__ = __call__ = _read


def global_state() -> tuple[object, ...]:
    return runtime.autocast_state(), backend_flags()


def _storages(tensors: list[Tensor]) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class Aliases:
    """Which tensors share their memory, or would at another shape, where `reshape` returns a view and not a copy."""

    def __init__(self) -> None:
        self._groups: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()  # by storage

    def groups_of(self, tensors: list[Tensor]) -> set[object]:
        return {self._groups.setdefault(storage, object()) for storage in _storages(tensors)}

    def join(self, source: Tensor, result: Tensor) -> None:
        for group in self.groups_of([source]):
            self._groups.update(dict.fromkeys(_storages([result]), group))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def versions_of(tensors: list[Tensor]) -> list[int]:
    return [torch_internals.version_of(tensor) for tensor in tensors if not tensor.is_inference()]


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, device: torch.device, syncs: list[Any], reads: Reads) -> None:
        super().__init__()
        self.reads = reads
        self.device, self.syncs, self.settings = device, syncs, global_state()
        self.draws, self.aliases, self._had_gradients = PrivateDraws(), Aliases(), torch.is_grad_enabled()
        self.nodes: list[Node] = []
        self.numbers: list[Symbolic] = []
        self.read_only: set[object] = set()  # the groups of aliases that weights and inputs are in
        self.unusable: dict[int, str] = {}  # as in Clone
        self.flags_read: list[Tensor] = []  # the model's tensors whose `requires_grad` was read
        self.failure: Unsupported | None = None  # kept, in case the model catches the exception
        self._sources: dict[int, tuple[weakref.ref[Tensor], Node | None]] = {}  # None if a view of it was modified
        self._layer, self._recording, self._recoverable, self._busy = "", True, False, False
        self._host_steps = 0  # how many operations so far needed the host
        self._written: list[object] = []

    # Failing

    def abort(self, reason: str, kind: type[Unsupported] = Unsupported, advice: str = MOVE_OUT) -> NoReturn:
        self.failure = self.failure or kind(f"{self._layer or 'it'} {reason}; {advice}")
        raise self.failure

    def _give_up(self, reason: str) -> None:
        if not self._recoverable:
            self.abort(reason, advice=MOVE_IN)
        self._recording = False

    def report(self, reason: str, obstacle: Obstacle) -> None:
        """Of a line that no graph can stand for. A submodule that the graph calls may still run it."""
        if obstacle is Obstacle.EFFECT:
            self.abort(reason)
        self._host_steps += obstacle is Obstacle.HOST
        if self._recording and not self._busy:
            self._give_up(reason)

    def settings_changed(self) -> bool:
        return global_state() != self.settings or (torch.is_grad_enabled() and not self._had_gradients)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """What the tracer does with tensors is not recorded."""
        before, self._busy = self._busy, True
        try:
            yield
        except Unrecordable as reason:
            self._give_up(str(reason))
        finally:
            self._busy = before

    # Values and their nodes

    def track(self, tensor: Tensor, node: Node | None) -> None:
        self._sources[id(tensor)] = weakref.ref(tensor), node

    def node_of(self, leaf: Any) -> Any:
        if isinstance(leaf, Symbolic):
            return leaf.source
        if is_plain(leaf):
            return value_of(leaf)
        if not isinstance(leaf, Tensor):
            raise Unrecordable(f"passes on an object of class {type(leaf).__name__}")
        reference, node = self._sources.get(id(leaf), (None, None))
        if reference is None or reference() is not leaf:
            if id(leaf) in self.unusable:
                raise Unrecordable(f"reads {self.unusable[id(leaf)]}")
            raise Unrecordable("uses a tensor whose origin cannot be traced: a global, a list, NumPy or an extension")
        if node is None:
            raise Unrecordable("modifies a tensor through a view of it, or through what would be one at another shape")
        return node

    def _add(self, node: Node) -> Node:
        node.layer = self._layer
        self.nodes.append(node)
        return node

    def _guard(self, node: Node, expected: object) -> None:
        self._add(Node(expect, (node, expected), required=True, needs_host=node.needs_host))

    def number(self, function: Callable[..., Any], *operands: Any) -> Any:
        value = function(*map(value_of, operands))
        if not self._recording:
            return value
        return symbolic(self, self._add(derived(function, *map(self.node_of, operands), example=value)))

    def branch(self, function: Callable[..., Any], *operands: Any) -> bool:
        if isinstance(result := self.number(function, *operands), Symbolic):
            self._guard(result.source, result.value)
        return value_of(result)

    def specialise(self, number: Symbolic) -> Any:
        if self._recoverable:
            self._recording = False  # calling that submodule serves every size, where a guard would serve one
        elif self._recording:
            self._guard(number.source, number.value)
        return number.value

    def _bind(self, node: Node, result: Any) -> Any:
        """Adds the node, and tracks what it returned. The parts of a container get a node each."""
        self._add(node)
        if isinstance(result, Tensor):
            if type(result) not in PLAIN_TENSORS or result.layout != torch.strided or result.is_nested:
                raise Unrecordable("computes a sparse tensor, or one of a subclass")
            node.example = Example.of(result)
            self.track(result, node)
            return result
        parts, assemble = torch_internals.flatten(result)
        flat = self._add(Node(steps.flatten, (node, steps.structure(parts)), required=node.required))
        flat.static, flat.needs_host = node.static, node.needs_host
        for index, part in enumerate(parts):
            item = derived(operator.getitem, flat, index, needs_host=node.needs_host)
            if isinstance(part, Tensor):
                parts[index] = self._bind(item, part.detach())
            elif steps.is_number(part):
                item.example = part
                parts[index] = symbolic(self, self._add(item))
            elif not is_plain(part):
                parts[index] = Opaque(functools.partial(self.abort, f"reads a {type(part).__name__} from a submodule"))
        return assemble(parts)

    # Operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and operations.name_of(func) not in operations.METADATA:
            with torch.inference_mode(False), torch.no_grad():  # inference tensors do not count their writes
                return self.__torch_function__(func, types, args, kwargs)
        if self._busy or self.reads.is_importing:
            return func(*args, **kwargs)
        name, given = operations.name_of(func), leaves((args, kwargs))
        plain = map_leaves(value_of, (args, kwargs)) if any(isinstance(x, Symbolic) for x in given) else (args, kwargs)
        if any(isinstance(leaf, torch.Generator) for leaf in given):
            self.abort("draws from a generator of its own")
        written = tensors_in(operations.written_by(name, args, kwargs))
        if written:
            if not self.read_only.isdisjoint(groups := self.aliases.groups_of(written)):
                self.abort("writes to its input or to its weights, or to what may be a view of them", SideEffect)
            self._written += groups
        if name == "requires_grad" and isinstance(args[0], nn.Parameter):
            self.flags_read.append(args[0])
        if name in operations.METADATA or (name == "type" and len(given) == 1):
            return func(*plain[0], **plain[1])

        results: list[Any] = []
        if self._recording:
            with self._own_work():
                return self._record(func, name, args, kwargs, plain, written, results)
        return results[0] if results else self._run(func, *plain)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Also notes whether it needed the host, and whether its result may be a view."""
        syncs = len(self.syncs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:  # if the model catches it, that is a branch which no guard describes
            if self._recording and not self._recoverable:
                self.failure = self.failure or failed(self._layer, error)
            self._recording = False
            raise
        given = tensors_in((args, kwargs))
        if operations.may_return_a_view(operations.name_of(func), kwargs):
            self.aliases.join(given[0], result)
        # A GPU kernel takes a 0-d CPU tensor by value, which a CUDA graph can hold.
        elsewhere = [t for t in (*given, *tensors_in(result)) if t.device != self.device]
        self._host_steps += len(self.syncs) > syncs or any(t.ndim or not t.is_cpu for t in elsewhere)
        return result

    def _record(
        self, func: Any, name: str, args: Any, kwargs: Any, plain: Any, written: list[Tensor], results: list[Any]
    ) -> Any:
        """The result also goes into `results`, so that the operation does not run twice if it is unrecordable."""
        node_args, node_kwargs = map_leaves(self.node_of, (args, kwargs))
        first = node_args[0] if node_args and isinstance(args[0], Tensor) else None
        if first and name in operations.SIZES:
            return func(*plain[0], **plain[1]) if first.static else self._size(name, first, *args[1:], **kwargs)
        if first and first.on_cpu and name in operations.TO_NUMBER:
            return operations.TO_NUMBER[name](self._number_of(first))
        if first and name in ("pad", "__getitem__"):
            rest = map_leaves(self._size_from_tensor, (args[1:], kwargs))
            node_args, node_kwargs = map_leaves(self.node_of, ((args[0], *rest[0]), rest[1]))
            plain = map_leaves(value_of, ((args[0], *rest[0]), rest[1]))
        if name.startswith(("empty", "new_empty")):
            raise Unrecordable("fills an uninitialised tensor")

        node = Node(func, node_args, node_kwargs, name)
        tensors, counts = tensors_in(plain), (self.draws.count, self._host_steps)
        versions, convolution = versions_of(tensors), operations.convolution(node, self.device)
        if convolution:
            results.append(torch.zeros(convolution.shape, dtype=convolution.dtype, device=self.device))
        else:
            results.append(self._run(func, *plain))
        result = results[0]
        if not tensors and not tensors_in(result):  # such as torch.device(...)
            map_leaves(lambda leaf: isinstance(leaf, Symbolic) and self.specialise(leaf), (args, kwargs))
            return result
        if self.settings_changed():
            raise Unrecordable("changes autocast, gradients or cuDNN's settings as it runs")
        node.random = node.required = self.draws.count > counts[0]
        node.needs_host = self._host_steps > counts[1] or node.random
        if node.random and name in regions.NOISE and result.device == self.device:
            node.target, node.needs_host = functools.partial(regions.draw, func), self._host_steps > counts[1]
        does_nothing = first and result is args[0] and not node.random and name in operations.MAY_DO_NOTHING
        if does_nothing and not operations.may_return_a_view(name, kwargs):
            return result
        if written:
            return self._in_place(node, written, args, result)
        if not isinstance(result, Tensor | tuple | list) or not all(isinstance(x, Tensor) for x in _parts(result)):
            raise Unrecordable(operations.describe_read(name))
        if versions_of(tensors) != versions:
            raise Unrecordable(f"modifies a tensor with {name}")
        if isinstance(result, Tensor) and not node.inputs and not node.random:
            self.track(result, node := constant(result.clone()))
            node.on_cpu = None if result.ndim else constant(result.to("cpu", copy=True))
            return result
        uploads = name in ("to", "cuda") and isinstance(result, Tensor) and result.device == self.device
        node.static = not node.random and (uploads or not node.needs_host) and all(each.static for each in node.inputs)
        result = self._bind(node, next((each.detach() for each in tensors if each is result), result))
        self._mirror_on_cpu(node)
        return result

    def _size(self, name: str, x: Node, dim: Any = None) -> Any:
        def read(function: Callable[..., int], value: int, *axis: int) -> Any:
            node = Node(function, (x, *axis), example=value, needs_host=x.example.device != self.device)
            return symbolic(self, self._add(node))

        shape = x.example.shape
        if name in ("ndim", "dim", "ndimension") or (dim is None and name != "__len__"):
            self._guard(read(Tensor.dim, len(shape)).source, len(shape))
        if name in ("ndim", "dim", "ndimension"):
            return len(shape)
        if dim is not None or name == "__len__":
            return read(Tensor.size, shape[axis := operator.index(dim or 0)], axis)
        sizes = [read(Tensor.size, size, axis) for axis, size in enumerate(shape)]
        return torch.Size(sizes) if name in ("shape", "size") else functools.reduce(operator.mul, sizes, 1)

    def _in_place(self, node: Any, written: list[Tensor], args: Any, result: Any) -> Any:
        """The graph gets the out-of-place form, and the tensor stands for its result from here on."""
        if len(written) != 1 or written[0] is not args[0] or "out" in node.kwargs or node.name == "__set__":
            raise Unrecordable(f"modifies a tensor with {node.name}")
        group = self.aliases.groups_of(written)
        for reference, _ in list(self._sources.values()):
            if (
                (other := reference()) is not None
                and type(other) is Tensor
                and self.aliases.groups_of([other]) == group
            ):
                self.track(other, None)
        node.target, node.name = functools.partial(steps.on_a_copy, node.target), operations.out_of_place(node.name)
        self._bind(node, args[0])
        return result

    # Sizes that a model computes in 0-d tensors. On a GPU, reading one back would wait for all earlier kernels.

    def _mirror_on_cpu(self, node: Node) -> None:
        given = leaves((node.args, node.kwargs))
        tensors = [each for each in nodes_in(given) if isinstance(each.example, Example)]
        scalar = isinstance(node.example, Example) and not node.example.shape and not node.random
        moves = node.name == "cuda" or any(isinstance(leaf, str | torch.device) for leaf in given)
        if scalar and tensors and all(each.on_cpu for each in tensors) and not moves:
            args, kwargs = map_leaves(lambda x: x.on_cpu if x in tensors else x, (node.args, node.kwargs))
            static = all(each.static for each in nodes_in((args, kwargs)))
            node.on_cpu = self._add(Node(node.target, args, kwargs, static=static))

    def _number_of(self, node: Node) -> Any:
        tensor = next(t for ref, each in self._sources.values() if each is node and (t := ref()) is not None)
        return symbolic(self, self._add(derived(Tensor.item, node.on_cpu, example=tensor.item())))

    def _size_from_tensor(self, leaf: Any) -> Any:
        is_size = isinstance(leaf, Tensor) and leaf.dtype == torch.int64 and self.node_of(leaf).on_cpu
        return self._number_of(self.node_of(leaf)) if is_size else leaf


def _parts(result: Any) -> Any:
    return [result] if isinstance(result, Tensor) else result
