"""The branch pass: spreads independent nodes over several streams, so that a CUDA graph runs them at the same time.

One layer of a short clip leaves most of a GPU idle, and a HiFi-GAN's three residual blocks do not depend on each other.
"""

import operator
from collections import defaultdict

from .. import ops
from ..cuda_graphs import MAX_STREAMS, join_streams, record_event, use_stream
from ..ir import Graph, Node, Rewriter, Subgraph, meta
from .outlining import size_nodes


def _producers(graph: Subgraph) -> dict[Node, list[Node]]:
    """Map each node that may launch kernels to those of its kind whose results it reads."""
    sizes, behind, producers = size_nodes(graph), dict[Node, list[Node]](), dict[Node, list[Node]]()
    for node in graph.calls:
        sources = list(dict.fromkeys(each for source in node.all_input_nodes for each in behind.get(source, ())))
        if node.target in (operator.getitem, ops.flatten):
            behind[node] = sources
        elif node not in sizes:
            behind[node], producers[node] = [node], sources
    return producers


def _assign_streams(producers: dict[Node, list[Node]]) -> dict[Node, int]:
    """Give each node the stream on which it could start first, if all nodes took equally long.

    Where several would do, it follows a node that it reads, since only kernels in one stream overlap their launches.
    """
    streams, ends, last = dict[Node, int](), dict[Node, int](), list[Node | None]([None] * MAX_STREAMS)
    for node, sources in producers.items():
        ready, free = max([ends[each] for each in sources], default=0), [ends.get(each, 0) for each in last]
        ranks = [(max(ready, time), each not in sources, -time) for each, time in zip(last, free, strict=True)]
        streams[node] = stream = ranks.index(min(ranks))
        ends[node], last[stream] = ranks[stream][0] + 1, node
    return streams


def on_streams(graph: Subgraph) -> Graph:
    """Return the graph with calls that change the stream. They do nothing unless a CUDA graph is being captured."""
    producers, rewriter, current = _producers(graph), Rewriter(graph), 0
    streams, events, shared = _assign_streams(producers), dict[Node, Node](), list[Node]()
    readers = defaultdict[Node, set[int]](set)
    for node, sources in producers.items():
        for source in sources:
            readers[source].add(streams[node])
    for node in graph.calls:
        if node in streams:
            waits = [events[each] for each in producers[node] if streams[each] != streams[node]]
            if waits or current != streams[node]:
                rewriter.call(use_stream, current := streams[node], waits, required=True, static=False)
            shared += [each for each in node.all_input_nodes if not meta(each).attribute] * bool(waits)
        rewriter.copy(node)
        if readers[node] - {current}:
            events[node] = rewriter.call(record_event, required=True, static=False)
    # PyTorch reuses a tensor's memory in the stream that allocated it, without waiting for its readers in others.
    rewriter.call(join_streams, shared, required=True, static=False)
    return rewriter.finish(graph.outputs)
