"""Rewrites a fused graph so that each row of a padded batch has a length of its own.

A kernel treats the end of a row as the end of its signal, and skips the tiles beyond it. What lies there is arbitrary,
and only framewise operations ever read it.
"""

import dataclasses
import operator

import torch
from torch import Tensor

from ...runtime import Unsupported
from ..vocoder import steps
from ..vocoder.graph import Graph, Node, constant, map_nodes
from .time_axes import TimeAxes, name_of


def _lengths_of_layers(frames: Tensor, rates: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    """For each layer, int32 [B, 2]: the length of each row's input and output."""
    return (frames[None, :, None] * rates + offsets).unbind()


def masked_graph(time: TimeAxes) -> Graph:
    """It takes the frames of each row as a second input, int32 [B]."""
    frames, table, layers = Node(None), Node(_lengths_of_layers), list[list[tuple[int, int]]]()
    nodes, new = [table], dict[Node, Node]()
    unwritten: set[Node] = set()  # the values that hold arbitrary memory beyond a row's end
    for node in time.graph.nodes:
        args, kwargs = map_nodes(new, (node.args, node.kwargs))
        if node.target is steps.pad and time.evaluate(node.args[2]) > 0:
            raise Unsupported(f"{name_of(node)} pads the end of a signal")
        if node.target in (steps.convolve, steps.alias_free_snake) and node in time.axes:
            if node.target is steps.convolve and time.values[node.args[1]].library:
                raise Unsupported("cuDNN computes its convolutions on this card")
            nodes.append(lengths := Node(operator.getitem, (table, len(layers))))
            layers.append([time.axes[each][1:] for each in (node.args[0], node)])
            kwargs = kwargs | {"lengths": lengths}
            unwritten.add(node)
        elif not time.is_size(node) and not unwritten.isdisjoint(node.inputs):
            if isinstance(value := time.values[node], Tensor) and not (value.is_floating_point() or value.is_complex()):
                raise Unsupported(f"{name_of(node)} turns a signal into integers")  # which might be an index
            unwritten.add(node)
        new[node] = dataclasses.replace(node, args=args, kwargs=kwargs)
        nodes.append(new[node])
    rates, offsets = torch.tensor(layers, dtype=torch.int32, device=time.x.device)[:, None].unbind(-1)
    table.args = frames, constant(rates), constant(offsets)
    return Graph([*time.graph.inputs, frames], nodes, [new[each] for each in time.graph.outputs], list)
