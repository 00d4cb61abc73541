"""The fusion pass: gives each convolution the operations that follow it as its epilogue.

It starts at a convolution, and takes one consumer after another for as long as they fit the epilogue's fixed order.
Where no convolution comes first, as after an instance norm, the same epilogue runs as a kernel of its own. An operation
that we do not know ends the chain, and gets its operands in the layout that the stock model would give it.
"""

import dataclasses
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...kernels._common.validation import Config
from ...kernels.conv import tiling
from ...kernels.conv.op import MAX_RESIDUALS, Epilogue
from ...kernels.snake.reference import coefficients
from . import steps
from .cost_model import estimate
from .graph import Graph, Node, derived, expect, live_nodes, map_leaves, nodes_in
from .operations import Convolution
from .patterns import Op, recognise
from .tf32_pass import round_in_producers

# The order of an epilogue. A scale may also come last, if it is a number.
_STAGES = {"conv": 0, "crop": 0, "norm": 1, "scale": 1, "shift": 1, "gate": 2, "sum": 3, "activation": 5, "snake": 5}
_FACTOR, _ACTIVATION = 4, 5


class _FusionPass:
    def __init__(self, graph: Graph, device: torch.device, backend: str, config: Config, epilogues: bool) -> None:
        self.device, self.backend, self.config, self.epilogues = device, backend, config, epilogues
        nodes, self.ops = recognise(graph, device)
        self.aliases: dict[Node, Node] = {}
        self._remove_duplicates(nodes)
        self.nodes = live_nodes(nodes, graph.outputs, self._inputs_of)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.users: defaultdict[Node, list[Node | None]] = defaultdict(list)  # None is the model's caller
        for node in self.nodes:
            for source in () if self._reads_size(node) else self._inputs_of(node):
                self.users[source].append(node)
        for node in nodes_in(graph.outputs):
            self.users[node].append(None)

        self.emitted: list[Node] = []
        self.values: dict[Node, Any] = {}  # what stands for each node in the new graph
        self.kernel_dtypes: dict[Node, torch.dtype] = {}  # of the values that are known to be dense and channels-last
        self.sizes: dict[Node, list[Any]] = {}
        self.conversions: dict[tuple[object, ...], Node] = {}
        self.layer = ""

    def _remove_duplicates(self, nodes: list[Node]) -> None:
        """Operations skip identities, and share an activation, as the parallel blocks of a HiFi-GAN can."""
        first: dict[Op, Node] = {}
        for node in nodes:
            if op := self.ops.get(node):
                op = self.ops[node] = op._replace(signals=tuple(self.aliases.get(each, each) for each in op.signals))
                if op.kind == "identity":
                    self.aliases[node] = op.signals[0]
                elif op.kind == "activation" and first.setdefault(op, node) is not node:
                    self.aliases[node], self.ops[node] = first[op], Op("identity", (first[op],))

    def _inputs_of(self, node: Node) -> list[Node]:
        return self.ops[node].inputs if node in self.ops else node.inputs

    def _reads_size(self, node: Node) -> bool:
        """The sizes of our own signals are computed from lengths, so the signals need not exist."""
        return node.target in (Tensor.size, Tensor.dim) and node.args[0] in self.ops

    # Choosing the chains

    def _is_padding_of_convolution(self, node: Node) -> bool:
        op, (user, *others) = self.ops.get(node), self.users[node] or [None]
        if op is None or op.kind != "pad" or op.settings[2] != "constant" or others or user not in self.ops:
            return False
        sizes = [each.example if isinstance(each, Node) else each for each in op.settings[:2]]
        consumer = self.ops[user]
        plain = consumer.kind == "conv" and not consumer.settings[0].geometry.transposed
        return plain and consumer.signals == (node,) and min(sizes) >= 0 and consumer.settings[0].padding == (0, 0)

    def _is_cast_by_users(self, node: Node, dtype: torch.dtype) -> bool:
        """Under autocast, an activation may give float32 that the next convolution rounds anyway."""
        return all(
            user in self.ops and self.ops[user].kind == "conv" and user.example.dtype == dtype
            for user in self.users[node]
        )

    def _stage(self, node: Node, previous: int) -> int | None:
        op = self.ops[node]
        if op.kind == "scale" and previous > 1 and isinstance(op.settings[0], float):
            return _FACTOR
        return _STAGES.get(op.kind)

    def _chain_from(self, head: Node, claimed: set[Node]) -> list[Node]:
        chain, stage, dtype = [head], _STAGES[self.ops[head].kind], head.example.dtype
        while self.epilogues and stage < _ACTIVATION and self.users[last := chain[-1]]:
            user, *others = self.users[last]
            if user is None or user not in self.ops or user in claimed or last not in self.ops[user].signals:
                break
            op, after = self.ops[user], self._stage(user, stage)
            if after is None or after < stage or op.kind in ("conv", "norm") or (others and after != _ACTIVATION):
                break
            if user in others or (user.example.dtype != dtype and not self._is_cast_by_users(user, dtype)):
                break
            kinds = [self.ops[node].kind for node in chain]
            if op.kind in ("crop", "gate") and (op.kind in kinds or (op.kind == "gate" and kinds[0] == "conv")):
                break
            if op.kind == "sum":  # of two chains, the later one takes it, as the other is ready by then
                later = max(op.signals, key=lambda each: self.position.get(each, -1))
                if kinds.count("sum") == MAX_RESIDUALS or (later is not last and self._could_add(later)):
                    break
            chain.append(user)
            stage = after
        return chain

    def _could_add(self, node: Node) -> bool:
        return node in self.ops and _STAGES.get(self.ops[node].kind, _ACTIVATION) <= 3 and len(self.users[node]) == 1

    # Building the new graph

    def _emit(self, target: Any, *args: Any, **fields: Any) -> Node:
        self.emitted.append(derived(target, *args, layer=self.layer, **fields))
        return self.emitted[-1]

    def _converted(self, target: Any, node: Node, *settings: Any) -> Node:
        if (key := (target, value := self.values.get(node, node), *settings)) not in self.conversions:
            self.conversions[key] = self._emit(target, value, *settings)
        return self.conversions[key]

    def _stock(self, value: Any) -> Any:
        """Arguments as an operation that we do not know needs them."""

        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaf
            if leaf in self.ops:
                example = leaf.example
                return self._converted(steps.as_stock, leaf, example.dtype, example.transposed)
            return self.values.get(leaf, leaf)

        return map_leaves(convert, value)

    def _signal(self, node: Node, dtype: torch.dtype) -> Node:
        if self.kernel_dtypes.get(value := self.values.get(node, node)) == dtype:
            return value
        return self._converted(steps.as_signal, node, node.example.shape[1], dtype)

    def _sizes_of(self, node: Node) -> list[Any]:
        if node not in self.sizes:
            value = self._converted(steps.sizes, node, node.example.shape[1])
            self.sizes[node] = [self._emit(operator.getitem, value, axis) for axis in range(3)]
        return self.sizes[node]

    def _window(self, conv: Convolution, padding: Any = None, crop: Any = None) -> steps.Window:
        width, (left, right) = conv.weight.example.shape[2], padding or conv.padding
        return steps.Window(conv.geometry, width, left, right, conv.output_padding, crop)

    def _propagate_sizes(self, node: Node, op: Op) -> None:
        batch, _, length = self._sizes_of(op.signals[0])
        if op.kind == "conv":
            window = self._window(op.settings[0])
            if window.geometry.stride > 1 or node.example.shape[2] != op.signals[0].example.shape[2]:
                length = self._emit(steps.convolved_length, length, window)
        elif op.kind == "pad":
            length = self._emit(steps.padded_length, length, *self._stock(op.settings[:2]))
        elif op.kind == "crop":
            length = self._emit(steps.cropped_length, length, *self._stock(op.settings))
        self.sizes[node] = [batch, node.example.shape[1], length]

    def _vector(self, operand: Any, channels: int) -> Node:
        if isinstance(operand, float):
            return self._emit(steps.filled_vector, operand, channels, self.device)
        return self._emit(steps.as_vector, self._stock(operand), channels)

    def _scale(self, parts: dict[str, Any], vector: Node) -> None:
        for key in ("scale", "shift"):
            if key in parts:
                parts[key] = self._emit(torch.mul, parts[key], vector)
        parts.setdefault("scale", vector)

    def _shift(self, parts: dict[str, Any], vector: Node) -> None:
        parts["shift"] = self._emit(torch.add, parts["shift"], vector) if "shift" in parts else vector

    def _add_to_epilogue(self, parts: dict[str, Any], node: Node, previous: Node, dtype: torch.dtype) -> None:
        (kind, signals, settings), channels = self.ops[node], node.example.shape[1]
        if kind == "norm":
            statistics = self._emit(
                steps.norm_statistics, self._signal(previous, dtype), settings[2], self.backend, name="instance norm"
            )
            parts["bias"], parts["scale"] = (self._emit(operator.getitem, statistics, index) for index in range(2))
            for apply, tensor in zip((self._scale, self._shift), settings, strict=False):
                if tensor is not None:
                    apply(parts, self._emit(steps.channel_vector, self._stock(tensor), channels))
        elif kind == "scale" and (parts.keys() & {"gate", "residuals"}):
            parts["factor"] = parts.get("factor", 1.0) * settings[0]
        elif kind in ("scale", "shift"):
            (self._scale if kind == "scale" else self._shift)(parts, self._vector(settings[0], channels))
        elif kind == "gate":
            parts["gate"] = self._emit(steps.as_vector, self._stock(settings[0]), 1, 2)
        elif kind == "sum":
            other = signals[signals[0] is previous]
            parts["residuals"] = (*parts.get("residuals", ()), self._signal(other, dtype))
        elif kind == "snake":
            both = self._emit(coefficients, *settings[0], settings[1])
            parts["alpha"], parts["gain"] = (self._emit(operator.getitem, both, index) for index in range(2))
            parts["activation"] = "snake"
        elif kind == "activation":
            parts["activation"], parts["slope"] = settings[:2]
            if settings[0] == "snake":
                parts["alpha"], parts["gain"] = (self._vector(each, channels) for each in settings[2:])

    def _emit_chain(self, chain: list[Node]) -> None:
        head, dtype, parts = chain[0], chain[0].example.dtype, dict[str, Any]()
        self.layer, op = head.layer, self.ops[head]
        (source,) = op.signals[:1]
        for previous, node in zip([source, *chain], chain, strict=False):
            self._add_to_epilogue(parts, node, previous, dtype)
        keep_input = len(chain) > 1 and len(self.users[chain[-2]]) > 1
        if op.kind == "conv":
            conv: Convolution = op.settings[0]
            for size in conv.assumed:
                self._emit(expect, self._stock(size), size.example, required=True)
            padding = None
            if self._is_padding_of_convolution(source):
                padding, source = self._stock(self.ops[source].settings[:2]), self.ops[source].signals[0]
            crops = [self._stock(self.ops[node].settings[0]) for node in chain if self.ops[node].kind == "crop"]
            if conv.bias is not None:
                parts["bias"] = self._emit(steps.channel_vector, self._stock(conv.bias), head.example.shape[1])
            shape = conv.weight.example.shape
            weight = self._emit(steps.pack, self._stock(conv.weight), shape, conv.geometry, dtype, self.backend)
            operands = self._signal(source, dtype), weight, self._window(conv, padding, *crops)
            epilogue = Epilogue(**parts, keep_input=keep_input)
            result = self._emit(steps.convolve, *operands, epilogue, self.backend, self.config, name="convolution")
        else:
            epilogue = Epilogue(**parts, keep_input=keep_input)
            result = self._emit(steps.pointwise, self._signal(source, dtype), epilogue, self.backend, name="pointwise")
        result.required = not self.users[chain[-1]]  # only its size is read, which holds if the step's checks pass
        results = [self._emit(operator.getitem, result, index) for index in range(2)] if keep_input else [result]
        for node, value in zip(reversed(chain), results, strict=False):
            self.values[node], self.kernel_dtypes[value], value.example = value, dtype, node.example

    def _emit_alone(self, node: Node, op: Op) -> None:
        (source,) = op.signals
        if op.kind == "identity":
            self.values[node] = self.values.get(source, source)
        elif op.kind == "alias_free":
            dtype = torch.promote_types(source.example.dtype, node.example.dtype)
            operands = self._signal(source, dtype), *op.settings, self.backend
            self.values[node] = self._emit(steps.alias_free_snake, *operands, name="alias-free Snake")
            self.kernel_dtypes[self.values[node]] = dtype
            self.values[node].example = node.example._replace(dtype=dtype)
        elif op.kind == "elementwise":
            x = self._signal(source, source.example.dtype)
            self.values[node] = dataclasses.replace(node, args=(x, *node.args[1:]))
            self.emitted.append(self.values[node])
        else:
            x = self._signal(source, source.example.dtype)
            self.values[node] = self._emit(getattr(steps, op.kind), x, *self._stock(op.settings))

    def run(self, outputs: list[Any]) -> list[Any]:
        chains: dict[Node, list[Node]] = {}  # by their last node, where all their operands are ready
        claimed: set[Node] = set()
        for node in self.nodes:
            self.layer, op = node.layer, self.ops.get(node)
            if self._reads_size(node):
                self.values[node] = self.sizes[node.args[0]][node.args[1]] if node.target is Tensor.size else 3
            elif op is None:
                args, kwargs = self._stock((node.args, node.kwargs))
                self.values[node] = dataclasses.replace(node, args=args, kwargs=kwargs)
                self.emitted.append(self.values[node])
            else:
                self._propagate_sizes(node, op)
                if node not in claimed and op.kind in _STAGES and op.kind != "crop":
                    claimed.update(chain := self._chain_from(node, claimed))
                    chains[chain[-1]] = chain
                if node in chains:
                    self._emit_chain(chains[node])
                elif node not in claimed and not self._is_padding_of_convolution(node):
                    self._emit_alone(node, op)
        self.layer = ""
        return self._stock(outputs)


def fuse(graph: Graph, device: torch.device, backend: str, config: Config, *, epilogues: bool = True) -> Graph:
    """With `epilogues=False`, every sum and activation is a kernel of its own, which shows what fusing them gains."""
    fusion = _FusionPass(graph, device, backend, config, epilogues)
    outputs = fusion.run(graph.outputs)
    cost = estimate(graph.inputs, {node: fusion.ops[node] for node in fusion.nodes if node in fusion.ops}, fusion.users)
    graph = graph._replace(nodes=live_nodes(fusion.emitted, outputs), outputs=outputs, cost=cost)
    return round_in_producers(graph) if backend == "triton" and tiling.uses_tf32(device) else graph
