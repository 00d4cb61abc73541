"""The branch pass: spreads independent nodes over several streams, so that a CUDA graph runs them at the same time.

One layer of a short clip leaves most of a GPU idle, and a HiFi-GAN's three residual blocks do not depend on each other.
"""

import operator
import sys
from collections import defaultdict
from typing import Any

from .. import ops
from ..cuda_graphs import MAX_STREAMS, join_streams, record_event, use_stream
from ..ir import Graph, Node, Rewriter, Subgraph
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


def _assign_streams(producers: dict[Node, list[Node]], streams: dict[Node, int], count: int) -> None:
    """Give each node that has none the stream on which it could start first, if all nodes took equally long.

    Where several would do, it follows a node that it reads, since only kernels in one stream overlap their launches.
    """
    ends, last = dict[Node, int](), list[Node | None]([None] * count)
    for node, sources in producers.items():
        ready, free = max([ends[each] for each in sources], default=0), [ends.get(each, 0) for each in last]
        ranks = [(max(ready, time), each not in sources, -time) for each, time in zip(last, free, strict=True)]
        stream = streams.setdefault(node, ranks.index(min(ranks)))
        ends[node], last[stream] = ranks[stream][0] + 1, node


def _lifetimes(
    graph: Subgraph, producers: dict[Node, list[Node]], streams: dict[Node, int], max_unread: int
) -> dict[Any, list[Node]]:
    """Map nodes to the values that must stay alive until they start. Those under None must stay alive to the end.

    PyTorch reuses a tensor's memory in the stream that allocated it, without waiting for its readers in other streams.
    So the tensor is kept until that stream has waited for them. If there are more than `max_unread` such readers, the
    earliest are added to the `producers` of that stream's next node.
    """
    owners = defaultdict[Node, set[int]](set)  # the streams that may have allocated a value, which may be a view
    finished = dict[Node, set[Node]]()  # the nodes that have finished when a node has
    latest, pending = dict[int, set[Node]](), defaultdict[int, list[tuple[Node, Node]]](list)
    kept, sizes = defaultdict[Any, list[Node]](list), size_nodes(graph)
    for node in graph.calls:
        if not ops.is_kernel(node) and node not in sizes:
            owners[node].update(*[owners[each] for each in node.all_input_nodes])
        if (stream := streams.get(node)) is None:
            continue
        owners[node].add(stream)
        readers = list(dict.fromkeys(reader for reader, _ in pending[stream]))
        producers[node] += readers[: max(len(readers) - max_unread, 0)]
        earlier = [finished[each] for each in producers[node]]
        finished[node] = latest[stream] = {node}.union(latest.get(stream, ()), *earlier)
        kept[node] = [value for reader, value in pending[stream] if reader in finished[node]]
        pending[stream] = [(reader, value) for reader, value in pending[stream] if reader not in finished[node]]
        for value in node.all_input_nodes:
            for owner in owners[value] - {stream}:
                pending[owner].append((node, value))
    kept[None] = [value for each in pending.values() for _, value in each]
    return kept


def on_streams(
    graph: Subgraph, streams: dict[Node, int] | None = None, max_unread: int = sys.maxsize, count: int = MAX_STREAMS
) -> Graph:
    """Return the graph with calls that change the stream. They do nothing unless a CUDA graph is being captured.

    `streams` has the nodes that must run in a certain one of the `count` streams, and receives the others.
    """
    producers, rewriter, current = _producers(graph), Rewriter(graph), 0
    streams, events = {} if streams is None else streams, dict[Node, Node]()
    _assign_streams(producers, streams, count)
    readers, kept = defaultdict[Node, set[int]](set), _lifetimes(graph, producers, streams, max_unread)
    for node, sources in producers.items():
        for source in sources:
            readers[source].add(streams[node])
    for node in graph.calls:
        if node in streams:
            waits = [events[each] for each in producers[node] if streams[each] != streams[node]]
            if waits or current != streams[node]:
                rewriter.call(use_stream, current := streams[node], waits, kept[node], required=True, static=False)
        rewriter.copy(node)
        if readers[node] - {current}:
            events[node] = rewriter.call(record_event, required=True, static=False)
    rewriter.call(join_streams, kept[None], required=True, static=False)
    return rewriter.finish(graph.outputs)
