"""The fusion pass: gives each convolution the operations that follow it as its epilogue.

It starts at a convolution, and takes one consumer after another for as long as they fit the epilogue's fixed order.
Where no convolution comes first, as after an instance norm, the same epilogue runs as a kernel of its own. An operation
that we do not know ends the chain.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from ...kernels._common.validation import Config
from ...kernels.conv.op import MAX_RESIDUALS, Epilogue
from ...kernels.snake.reference import coefficients
from .. import ops
from ..ir import Graph, Node, Rewriter, example, expect, meta, nodes_in, traced_value
from ..tracing.functions import LINEAR, Convolution
from .cost_model import estimate
from .layout import mark_any_layout
from .patterns import Matcher, Pattern, Recognised, recognise

# The order of an epilogue's stages. A scale by a plain number may also follow the sums, as the stage _FACTOR.
_STAGES = {"conv": 0, "crop": 0, "norm": 1, "scale": 1, "shift": 1, "gate": 2, "sum": 3, "activation": 5, "snake": 5}
_FACTOR, _ACTIVATION = 4, 5


def _keeps_order(kinds: list[str]) -> bool:
    """Return whether a chain's last shift or scale still fits (y + bias) · scale + shift without being reordered.

    Expanding (y + c) · s would give NaN where s is infinite, and merging two shifts would skip a rounding. The bias
    of the convolution or norm at the chain's head does not count as a shift, so it may still be folded.
    """
    steps = ["scale" if kind == "norm" else kind for kind in kinds if kind in ("norm", "scale", "shift")]
    return steps[-2:] != ["shift", "shift"] and steps[-3:] != ["scale", "shift", "scale"]


class _Fusion(Rewriter):
    def __init__(
        self, graph: Graph, found: Recognised, device: torch.device, backend: str, config: Config, epilogues: bool
    ) -> None:
        super().__init__(graph)
        self.device, self.backend, self.config, self.epilogues = device, backend, config, epilogues
        self.found, self.patterns, self.users = found, found.patterns, found.users
        self.position = {node: index for index, node in enumerate(found.nodes)}
        self.sizes: dict[Node, list[Any]] = {}  # each signal's batch size, channels and length
        self.layer = ""

    # Choosing the chains

    def _is_padding_of_convolution(self, node: Node) -> bool:
        """Return whether the node is a zero padding that feeds a single convolution, which can do the padding."""
        pattern, (user, *others) = self.patterns.get(node), self.users[node] or [None]
        pads_with_zeros = pattern is not None and pattern.kind == "pad" and pattern.settings[2] == "constant"
        if not pads_with_zeros or others or user not in self.patterns:
            return False
        sizes = [traced_value(each) for each in self.patterns[node].settings[:2]]
        consumer = self.patterns[user]
        plain = consumer.kind == "conv" and not consumer.settings[0].geometry.transposed
        return plain and consumer.signals == (node,) and min(sizes) >= 0 and consumer.settings[0].padding == (0, 0)

    def _stage(self, node: Node, previous: int) -> int | None:
        """Return the node's place in an epilogue that has reached the stage `previous`, if it has one."""
        pattern = self.patterns[node]
        if pattern.kind == "scale" and previous > 1 and isinstance(pattern.settings[0], float):
            return _FACTOR
        return _STAGES.get(pattern.kind)

    def _chain_from(self, head: Node, claimed: set[Node]) -> list[Node]:
        """Return the nodes that one kernel computes, starting with `head`. `claimed` nodes belong to other kernels."""
        chain, stage, dtype = [head], _STAGES[self.patterns[head].kind], example(head).dtype
        while self.epilogues and stage < _ACTIVATION and self.users[last := chain[-1]]:
            user, *others = self.users[last]
            if user is None or user not in self.patterns or user in claimed or last not in self.patterns[user].signals:
                break
            pattern, after = self.patterns[user], self._stage(user, stage)
            if after is None or after < stage or pattern.kind in ("conv", "norm") or (others and after != _ACTIVATION):
                break
            if user in others or not self.found.has_type(user, dtype):
                break
            kinds = [self.patterns[node].kind for node in chain]
            is_repeated = pattern.kind in ("crop", "gate") and pattern.kind in kinds
            if is_repeated or (pattern.kind == "gate" and kinds[0] == "conv"):  # only the pointwise kernel has a gate
                break
            if after == _STAGES["scale"] and not _keeps_order([*kinds, pattern.kind]):
                break
            if pattern.kind == "sum":  # the later of the two chains takes the sum, as the other is ready by then
                later = max(pattern.signals, key=lambda each: self.position.get(each, -1))
                if kinds.count("sum") == MAX_RESIDUALS or (later is not last and self._could_add(later)):
                    break
            chain.append(user)
            stage = after
        return chain

    def _could_add(self, node: Node) -> bool:
        """Return whether the chain that ends in this node could take a sum next."""
        stage = _STAGES.get(self.patterns[node].kind, _ACTIVATION) if node in self.patterns else _ACTIVATION
        return stage <= _STAGES["sum"] and len(self.users[node]) == 1

    # Building the new graph

    def _emit(self, target: Any, *args: Any, **known: Any) -> Node:
        return self.call(target, *args, layer=self.layer, **known)

    def _sizes_of(self, node: Node) -> list[Any]:
        if node not in self.sizes:
            sizes = self._emit(ops.sizes, node, example(node).shape[1])
            self.sizes[node] = [self._emit(operator.getitem, sizes, axis) for axis in range(3)]
        return self.sizes[node]

    def _window(self, conv: Convolution, padding: Any = None, crop: Any = None) -> ops.Window:
        width, (left, right) = example(conv.weight).shape[2], padding or conv.padding
        return ops.Window(conv.geometry, width, left, right, conv.output_padding, crop)

    def _propagate_sizes(self, node: Node, pattern: Pattern) -> None:
        """Add nodes that compute the signal's sizes, as the signal itself may vanish into an epilogue."""
        batch, _, length = self._sizes_of(pattern.signals[0])
        if pattern.kind == "conv":
            window = self._window(pattern.settings[0])
            if window.geometry.stride > 1 or example(node).shape[2] != example(pattern.signals[0]).shape[2]:
                length = self._emit(ops.convolved_length, length, window)
        elif pattern.kind == "pad":
            length = self._emit(ops.padded_length, length, *pattern.settings[:2])
        elif pattern.kind == "crop":
            length = self._emit(ops.cropped_length, length, *pattern.settings)
        self.sizes[node] = [batch, example(node).shape[1], length]

    def _vector(self, operand: Any, channels: int) -> Node:
        if isinstance(operand, float):
            return self._emit(ops.filled_vector, operand, channels, self.device)
        return self._emit(ops.as_vector, operand, channels)

    def _scale(self, parts: dict[str, Any], vector: Node) -> None:
        if "shift" in parts and "scale" not in parts:
            parts["bias"] = parts.pop("shift")
        for key in ("scale", "shift"):  # here, only a norm can have a shift already
            if key in parts:
                parts[key] = self._emit(torch.mul, parts[key], vector)
        parts.setdefault("scale", vector)

    def _shift(self, parts: dict[str, Any], vector: Node) -> None:
        parts["shift"] = self._emit(torch.add, parts["shift"], vector) if "shift" in parts else vector

    def _add_to_epilogue(self, parts: dict[str, Any], node: Node, previous: Node, dtype: torch.dtype) -> None:
        """Add the node, which follows `previous` in its chain, to the fields of an Epilogue."""
        (kind, signals, settings), channels = self.patterns[node], example(node).shape[1]
        if kind == "norm":
            operands = previous, settings[2], self.backend
            statistics = self._emit(ops.norm_statistics, *operands, operation="instance norm", signal_dtype=dtype)
            parts["bias"], parts["scale"] = (self._emit(operator.getitem, statistics, index) for index in range(2))
            for apply, tensor in zip((self._scale, self._shift), settings, strict=False):
                if tensor is not None:
                    apply(parts, self._emit(ops.channel_vector, tensor, channels))
        elif kind == "scale" and (parts.keys() & {"gate", "residuals"}):
            parts["factor"] = parts.get("factor", 1.0) * settings[0]
        elif kind in ("scale", "shift"):
            (self._scale if kind == "scale" else self._shift)(parts, self._vector(settings[0], channels))
        elif kind == "gate":
            parts["gate"] = self._emit(ops.as_vector, settings[0], 1, 2)
        elif kind == "sum":
            other = signals[signals[0] is previous]
            parts["residuals"] = (*parts.get("residuals", ()), other)
        elif kind == "snake":
            both = self._emit(coefficients, *settings[0], settings[1].log_scale)
            parts["alpha"], parts["gain"] = (self._emit(operator.getitem, both, index) for index in range(2))
            parts["activation"] = "snake"
        elif kind == "activation":
            parts["activation"], parts["slope"] = settings[:2]
            if settings[0] == "snake":
                parts["alpha"], parts["gain"] = (self._vector(each, channels) for each in settings[2:])

    def _emit_chain(self, chain: list[Node]) -> None:
        """Add the one kernel that computes the chain."""
        head, dtype, parts = chain[0], example(chain[0]).dtype, dict[str, Any]()
        self.layer, pattern = meta(head).layer, self.patterns[head]
        (source,) = pattern.signals[:1]
        for previous, node in zip([source, *chain], chain, strict=False):
            self._add_to_epilogue(parts, node, previous, dtype)
        # If others read the activation's input too, the kernel returns both.
        parts["keep_input"] = keep_input = len(chain) > 1 and len(self.users[chain[-2]]) > 1
        if pattern.kind == "conv":
            conv: Convolution = pattern.settings[0]
            for size in conv.assumed:
                self._emit(expect, size, example(size), required=True)
            padding = None
            if self._is_padding_of_convolution(source):
                padding, source = self.patterns[source].settings[:2], self.patterns[source].signals[0]
            crops = [self.patterns[node].settings[0] for node in chain if self.patterns[node].kind == "crop"]
            if conv.bias is not None:
                bias = self._emit(ops.channel_vector, conv.bias, example(head).shape[1])
                parts["bias"] = self._emit(torch.add, bias, parts["bias"]) if "bias" in parts else bias
            settings = example(conv.weight).shape, conv.geometry, dtype, self.backend, head.target is ops.linear
            weight = self._emit(ops.pack, conv.weight, *settings)
            operands = source, weight, self._window(conv, padding, *crops)
            call: tuple[Any, ...] = ops.convolve, *operands, Epilogue(**parts), self.backend, self.config
        else:
            call = ops.pointwise, source, Epilogue(**parts), self.backend
        # If only the result's size is read, the kernel still runs, since that size holds only if its checks pass.
        operation = LINEAR if head.target is ops.linear else "convolution" if pattern.kind == "conv" else "pointwise"
        result = self._emit(*call, operation=operation, signal_dtype=dtype, required=not self.users[chain[-1]])
        results = [self._emit(operator.getitem, result, index) for index in range(2)] if keep_input else [result]
        for node, value in zip(reversed(chain), results, strict=False):
            self.values[node], meta(value).example = value, example(node)

    def _emit_alone(self, node: Node, pattern: Pattern) -> None:
        """Add a pattern that is no part of any epilogue."""
        (x,) = pattern.signals
        known = {"example": example(node), "signal_dtype": example(x).dtype}
        if pattern.kind == "elementwise":
            self.copy(node, (x, *node.args[1:]), **known)
        elif pattern.kind == "alias_free":
            known |= {"signal_dtype": torch.promote_types(example(x).dtype, example(node).dtype)}
            call = ops.alias_free_snake, x, *pattern.settings, self.backend
            self.values[node] = self._emit(*call, operation="alias-free Snake", **known)
        else:
            target = {"identity": ops.identity, "pad": ops.pad, "crop": ops.crop}[pattern.kind]
            self.values[node] = self._emit(target, x, *pattern.settings, **known)

    def _is_decided(self, node: Node) -> bool:
        """Return whether the node computes or guards a number from sizes that are constant, such as channel counts."""
        is_arithmetic = node.target is expect or isinstance(example(node), int | float)
        return is_arithmetic and not nodes_in(self.translate(node.args))

    def run(self) -> None:
        chains: dict[Node, list[Node]] = {}  # by their last node, where all their operands are ready
        claimed: set[Node] = set()
        for node in self.found.nodes:
            self.layer, pattern = meta(node).layer, self.patterns.get(node)
            if self.found.reads_size(node):
                self.values[node] = self.sizes[node.args[0]][node.args[1]] if node.target is Tensor.size else 3
            elif self._is_decided(node):
                self.values[node] = example(node)
            elif pattern is None:
                self.copy(node)
            else:
                self._propagate_sizes(node, pattern)
                if node not in claimed and pattern.kind in _STAGES and pattern.kind != "crop":
                    claimed.update(chain := self._chain_from(node, claimed))
                    chains[chain[-1]] = chain
                if node in chains:
                    self._emit_chain(chains[node])
                elif node not in claimed and not self._is_padding_of_convolution(node):
                    self._emit_alone(node, pattern)


def fuse(traced: Graph, device: torch.device, backend: str, config: Config, epilogues: bool) -> Graph:
    """Return a graph that calls our kernels. It cannot run until the layout pass has added its transposes."""
    mark_any_layout(found := recognise(traced, Matcher(traced, device)))
    fusion = _Fusion(traced, found, device, backend, config, epilogues)
    fusion.run()
    graph = fusion.finish(traced.outputs)
    graph.assemble, graph.modules, graph.cost = traced.assemble, traced.modules, estimate(traced, found, device.type)
    traced.eliminate_dead_code()  # remove the nodes that `recognise` added
    return graph
