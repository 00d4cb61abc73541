"""Pictures of graphs and their routes, of time against rows, and of a speed-up step by step."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ...dispatch.plan import Node, Plan
from ...graph.summary import GraphListing, Operation, operations_of
from . import FIXED_LAYOUT, FLOOR, OTHERS, OURS, NotebookFigure, set_title, subplot_row

_ROUTES = {"library": OTHERS, "kernel": OURS, None: "#e8e8e8"}
_FUSED = ("matmul", "add", "bias", "relu", "gelu")
_BASELINES = ("transformers", "NVIDIA")  # contenders that are not steps of our optimisation
_MAX_DRAWN = 300  # operations
_LETTERS_ACROSS = 76  # about this many letters of a node's label fit across a graph
_CASTS = ("to", "type", "type_as", "astype", "half", "float", "bfloat16")
_RESHAPES = ("view", "reshape", "flatten", "permute", "permute_dims", "transpose", "t", "T", "mT")
_UNCHANGED = "other operations (reshapes are not drawn)"

Graph = Sequence[tuple[Node, str | None]]  # each node with its route


def _levels(graph: Graph) -> list[int]:
    """Return each node's level, counted back from the end, so that it is drawn just above its first use."""
    levels = [0] * len(graph)
    for place in reversed(range(len(graph))):
        for source in graph[place][0].sources:
            levels[source] = max(levels[source], levels[place] + 1)
    return levels


def _simplified(graph: Graph) -> Graph:
    """Return the graph with one name for all casts, and without reshapes and transposes, which compute nothing."""
    kept: list[tuple[Node, str | None]] = []
    places: list[tuple[int, ...]] = []  # for each node, the kept nodes that stand for it
    for node, route in graph:
        sources = tuple(place for source in node.sources for place in places[source])
        places.append(sources if node.label in _RESHAPES else (len(kept),))
        if node.label not in _RESHAPES:
            kept.append((node._replace(label="cast" if node.label in _CASTS else node.label, sources=sources), route))
    return kept


def _columns(graph: Graph, levels: Sequence[int]) -> list[float]:
    """Return the middle of each node, in letters. Nodes are ordered by where they are used, so few edges cross."""
    middles, uses = [0.0] * len(graph), defaultdict[int, list[float]](list)
    for level in range(max(levels, default=-1) + 1):
        places = [place for place, at in enumerate(levels) if at == level]
        places.sort(key=lambda place: statistics.fmean(uses[place] or [0]))
        letters = sum(len(graph[place][0].label) for place in places)
        gap = min(max((_LETTERS_ACROSS - letters) / len(places), 2), 8)
        left = -(letters + gap * len(places)) / 2
        for place in places:
            node, _ = graph[place]
            middles[place] = left + (len(node.label) + gap) / 2
            left += len(node.label) + gap
            for source in node.sources:
                uses[source].append(middles[place])
    return middles


def _draw(axes: Axes, graph: Graph, height: int) -> None:
    levels = _levels(graph)
    spots = [(middle, max(levels) - at) for middle, at in zip(_columns(graph, levels), levels, strict=True)]
    edges = (abs(middle) + len(node.label) / 2 for (middle, _), (node, _) in zip(spots, graph, strict=True))
    reach = max([_LETTERS_ACROSS / 2, *edges])
    for (node, route), spot in zip(graph, spots, strict=True):
        for source in node.sources:
            bend = 0.3 if spot[1] - spots[source][1] > 2 else 0  # curve long edges, such as residuals, around the nodes
            bend *= 10 if len(set(levels)) == len(levels) else 1  # in a single column, it must clear the long labels
            line = {"arrowstyle": "-", "color": FLOOR, "connectionstyle": f"arc3,rad={bend}"}
            axes.annotate("", spot, spots[source], arrowprops=line, zorder=1)
        box = {"boxstyle": "round,pad=0.15", "facecolor": _ROUTES[route], "linewidth": 0}
        colour = "white" if route else "black"
        axes.text(*spot, node.label, size=8, ha="center", va="center", color=colour, bbox=box, parse_math=False)
    axes.set(xlim=(-reach, reach), ylim=(height + 0.6, -0.8))
    axes.set_axis_off()


def _before_and_after(before: Graph, after: Graph, legend: Mapping[str | None, str]) -> Figure:
    height = max([1, *_levels(before), *_levels(after)])
    figure, row = subplot_row(2, 1.1 + 0.21 * height)
    for axes, graph, name in zip(row, (before, after), ("Before", "After"), strict=True):
        _draw(axes, graph, height)
        count = sum(node.label != "input" for node, _ in graph)
        set_title(axes, f"{name}: {count} operation{'' if count == 1 else 's'}")
    handles = [Patch(color=_ROUTES[route], label=label) for route, label in legend.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_plan(plan: Plan) -> Figure:
    """Plot the graph before and after `dispatch_blas`. The operations of a matmul have the colour of its route."""

    def graph(nodes: Sequence[Node]) -> Graph:
        drawn: list[tuple[Node, str | None]] = []
        for node in nodes:
            matmul = None if node.matmul is None else plan[node.matmul]
            label = matmul.name if matmul and node.label in ("linear", "attention") else node.label
            drawn.append((node._replace(label=label), matmul.route if matmul else None))
        return _simplified(drawn)

    legend = {"library": "the vendor's library", "kernel": "our kernel", None: _UNCHANGED}
    return _before_and_after(graph(plan._before), graph(plan._after), legend)


def _layer_graph(operations: list[Operation], layer: str) -> Graph:
    """Return the operations that belong to a layer, preceded by an "input" node for each outside value they read."""
    inside = [at for at, each in enumerate(operations) if not layer or f"{each.layer}.".startswith(f"{layer}.")]
    outside = sorted({source for at in inside for source in operations[at].inputs} - set(inside))
    places = {at: place for place, at in enumerate([*outside, *inside])}
    drawn: list[tuple[Node, str | None]] = [(Node("input", (), None), None) for _ in outside]
    for each in map(operations.__getitem__, inside):
        own = each.layer.removeprefix(layer).lstrip(".")
        label = f"{own}: {each.name}" if own.strip("0123456789.") else each.name  # an index alone names nothing
        sources = tuple(map(places.__getitem__, each.inputs))
        drawn.append((Node(label, sources, None), "kernel" if each.is_ours else None))
    return drawn


def plot_graph(graph: GraphListing, layer: str = "") -> Figure:
    """Draw `patch.graph` before and after fusion: all of it, or one layer such as "resblocks.0"."""
    if not isinstance(graph, GraphListing):
        raise TypeError(f"graph must be a patch.graph after a call that ran fused, got {type(graph).__name__}")
    if not isinstance(layer, str):
        raise TypeError(f'layer must be a name such as "resblocks.0", got {type(layer).__name__}')
    before, after = (_layer_graph(operations_of(each, graph.network), layer) for each in (graph.traced, graph.fused))
    if not 0 < len(before) <= _MAX_DRAWN:
        found = f"{len(before)} operations, and at most {_MAX_DRAWN} are drawn" if before else "no operations"
        raise ValueError(f"layer {layer!r} has {found}; pass one of the layers that print(patch.graph) shows")
    return _before_and_after(before, after, {"kernel": "one of our kernels", None: "PyTorch"})


def _rows_of(result: Any) -> str:
    """Return how many rows a Relax matmul has, as the end of its label, if that is a constant."""
    try:
        rows = math.prod(map(int, list(result.ty.shape)[:-1]))
    except (AttributeError, TypeError):
        return ""
    return f", {rows} row{'s' * (rows != 1)}"


def _relax_graph(function: Any, matmul_route: str | None) -> Graph:
    from tvm import relax

    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    calls = [binding for binding in bindings if isinstance(binding.value, relax.Call)]
    places, graph = {binding.var: place for place, binding in enumerate(calls)}, []
    for binding in calls:
        label = str(getattr(binding.value.op, "name", "call")).rpartition(".")[2]
        route = matmul_route if label == "matmul" else None
        if label == "call_dps_packed":
            words = re.split("[._]", binding.value.args[0].global_symbol)
            label, route = "+".join(word for word in words if word in _FUSED), "library"
        if label.startswith("matmul"):
            label += _rows_of(binding.var)
        sources = tuple(places[each] for each in relax.analysis.free_vars(binding.value) if each in places)
        graph.append((Node(label, sources, None), route))
    return _simplified(graph)


def plot_relax(before: Any, after: Any) -> Figure:
    """Plot a Relax function, such as `module["main"]`, before and after `BLASDispatch`."""
    legend = {"library": "the vendor's library", "kernel": "left for TVM to generate", None: _UNCHANGED}
    return _before_and_after(_relax_graph(before, None), _relax_graph(after, "kernel"), legend)


def plot_rows(groups: Mapping[str, Mapping[str, Any]], rows: Sequence[int]) -> Figure:
    """Plot time against rows, for each group.

    A group maps `library`, and optionally `ours`, to the seconds for each of `rows`. It also has a `floor`, and
    optionally a `crossover`.
    """
    figure = NotebookFigure(figsize=(11, 3.2), layout=FIXED_LAYOUT)  # a constrained one would double the time to draw
    margins = {"left": 0.075, "right": 0.99, "bottom": 0.25, "top": 0.91, "wspace": 0.18}
    row = figure.subplots(1, len(groups), squeeze=False, gridspec_kw=margins)[0]
    for axes, (name, group) in zip(row, groups.items(), strict=True):
        for key, label, colour in (("library", "the library (BLAS)", OTHERS), ("ours", "our kernel", OURS)):
            if key in group:
                axes.loglog(rows, [1e6 * seconds for seconds in group[key]], "o-", color=colour, label=label)
        floor = [1e6 * group["floor"]] * len(rows)
        axes.loglog(rows, floor, "--", color=FLOOR, label="floor: reading the weights once")
        if group.get("crossover"):
            axes.axvspan(0.9, 1.12 * group["crossover"], color=OURS, alpha=0.12, label="our kernel is faster")
        axes.minorticks_off()
        axes.set(xlabel="rows", ylabel="time (µs)", xlim=(0.9, 1.1 * rows[-1]))
        axes.set_xticks(rows, list(map(str, rows)))
        low, high = axes.get_ylim()
        ticks = [step * 10**power for power in range(-1, 7) for step in (1, 2, 5) if low < step * 10**power < high]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        set_title(axes, name)
    drawn = {label: handle for axes in row for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(drawn.values(), drawn, loc="lower center", ncols=len(drawn), frameon=False, borderaxespad=0)
    return figure


def plot_waterfall(case: Mapping[str, Any], title: str = "") -> Figure:
    """Plot a benchmark case from its first contender to ours. The pale part of a bar is what that step saved."""
    times = {name: timing["median"] for name, timing in case["timings"].items()}
    *steps, floor = (name for name in times if name not in _BASELINES)
    floors = {floor: times[floor]} | ({"arithmetic": case["arithmetic"]} if "arithmetic" in case else {})
    names, times = [*steps, *floors, *(name for name in times if name in _BASELINES)], times | floors
    figure = NotebookFigure(figsize=(11, 1.3 + 0.36 * len(names)), layout="constrained")
    axes, first = figure.subplots(), times[steps[0]]
    for place, name in enumerate(names):
        colour = FLOOR if name in floors else OURS if name in steps[1:] else OTHERS
        if name in steps[1:]:
            axes.barh(place, 1e3 * times[steps[place - 1]], 0.7, color=colour, alpha=0.2)
        milliseconds, gain = float(f"{1e3 * times[name]:.3g}"), f", {first / times[name]:.1f} × as fast" * (place > 0)
        axes.bar_label(
            axes.barh(place, 1e3 * times[name], 0.7, color=colour), [f"{milliseconds:g} ms{gain}"], padding=4
        )
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="time (ms); shorter is faster", xlim=(0, 1250 * max(times.values())), ylim=(len(names) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    set_title(axes, f"{title}: {case['name']}, {case['dtype']}".removeprefix(": "))
    key: dict[str, Any] = {
        "without workbench": OTHERS,
        "with this step and those above": OURS,
        "what this step saves": (OURS, 0.2),
        "a lower bound": FLOOR,
    }
    handles = [Patch(facecolor=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(key), frameon=False)
    return figure
