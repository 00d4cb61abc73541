"""Reads a trace of `torch.profiler`: which layer each kernel belongs to, and where the device waited."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

PREFIX = "workbench layer "  # a layer's profiler range is named this plus the layer's name ("" for the model)
CALL = "workbench call"
BACKWARD, OPTIMISER = " (backward)", "(optimiser)"  # the end of a name for a layer's backward pass; the updates' name
OUTSIDE = "(Python, NumPy or Numba)"  # it stands among the kernels, for the time that a layer works outside PyTorch
# Getting from one operator to the next takes the host less than this, even under the profiler. The rest of a longer
# gap is work. So is all of a gap that follows `tensor.numpy()` or precedes `torch.from_numpy`, which call these.
_LONGEST_LAUNCH_MICROSECONDS = 100
_TO_NUMPY, _FROM_NUMPY = "aten::resolve_neg", "aten::lift_fresh"
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_WRAPPERS = re.compile(rf"{PREFIX}|autograd::|torch::autograd::|GraphFunction|\w+Backward\d$")  # they are no kernels
Event = dict[str, Any]


@dataclass
class CallTimes:
    """Holds the times of one call, in seconds. On a CPU, each outermost operator counts as a kernel."""

    busy: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by layer
    idle: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by layer
    kernels: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by name
    launches: Counter[str] = field(default_factory=Counter)  # by the kernel's name


def _end(event: Event) -> float:
    return event["ts"] + event["dur"]


def _innermost(call: Event, ranges: list[Event]) -> tuple[list[float], list[str]]:
    """Return the times at which the innermost layer changes, and the layer that runs from each of them."""
    times, layers, stack = [call["ts"]], [""], [(_end(call), "")]
    for event in [*ranges, {"ts": _end(call), "dur": 0, "name": PREFIX}]:
        while len(stack) > 1 and stack[-1][0] <= event["ts"]:
            times.append(stack.pop()[0])
            layers.append(stack[-1][1])
        stack.append((_end(event), event["name"].removeprefix(PREFIX)))
        times.append(event["ts"])
        layers.append(stack[-1][1])
    return times, layers


def _training_ranges(events: list[Event], times: list[float], layers: list[str]) -> list[Event]:
    """Return ranges for the optimisers and for autograd's nodes. A node has the number of its forward operator."""
    made_in, ranges = dict[int, str](), []
    for event in events:
        number = event.get("args", {}).get("Sequence number")
        if event["name"].startswith("autograd::engine::evaluate_function"):
            ranges.append(event | {"name": PREFIX + made_in.get(number, "").removesuffix(BACKWARD) + BACKWARD})
        elif event["name"].startswith("Optimizer."):
            ranges.append(event | {"name": PREFIX + OPTIMISER})
        elif number is not None and not event["args"].get("Fwd thread id"):
            made_in[number] = layers[bisect.bisect_right(times, event["ts"]) - 1]
    return ranges


def _work_outside(operators: list[Event], times: list[float]) -> list[Event]:
    """Return an event for each stretch in which the host works, but runs no operator. Layers change at `times`."""
    changes = [{"ts": time, "dur": 0, "name": ""} for time in times]
    found, last = [], changes[0]
    for event in sorted([*changes, *operators], key=lambda each: each["ts"]):
        is_numpy = last["name"] == _TO_NUMPY or event["name"] == _FROM_NUMPY
        if (start := _end(last) + _LONGEST_LAUNCH_MICROSECONDS * (not is_numpy)) < event["ts"]:
            found.append({"ts": start, "dur": event["ts"] - start, "name": OUTSIDE})
        last = event if _end(event) >= _end(last) else last
    return found


def _while_idle(events: list[Event], kernels: list[tuple[float, Event]]) -> list[Event]:
    """Return the part of each of the host's events that comes after the kernels launched before it have ended."""
    found = []
    for event in events:
        start = max([event["ts"], *(_end(kernel) for launched, kernel in kernels if launched <= event["ts"])])
        found += [event | {"ts": start, "dur": _end(event) - start}] * (start < _end(event))
    return found


def has_gpu_events(events: list[Event]) -> bool:
    return any(event.get("cat") in _ON_GPU for event in events)


def read_calls(events: list[Event], on_gpu: bool) -> list[CallTimes]:
    """Return the times of each call. `events` are in Chrome's trace format, with times in microseconds."""
    spans = sorted((e for e in events if e.get("ph") == "X"), key=lambda e: (e["ts"], -e["dur"]))
    on_host = [event for event in spans if event.get("cat") in ("cpu_op", "user_annotation")]
    launches = [event for event in spans if event.get("cat") in ("cuda_runtime", "cuda_driver")]
    launched_at = {event["args"]["correlation"]: event["ts"] for event in launches if "correlation" in event["args"]}
    calls = []
    for call in (event for event in on_host if event["name"] == CALL):
        inside = [
            e for e in on_host if e["tid"] == call["tid"] and call["ts"] <= e["ts"] < _end(call) and e is not call
        ]
        ranges = [event for event in inside if event["name"].startswith(PREFIX)]
        ranges += _training_ranges(inside, *_innermost(call, ranges))
        times, layers = _innermost(call, sorted(ranges, key=lambda e: (e["ts"], -e["dur"])))
        operators = [e for e in inside if e["cat"] == "cpu_op" and not _WRAPPERS.match(e["name"])]
        waits = [e for e in launches if call["ts"] <= e["ts"] < _end(call)]
        work: list[tuple[Any, Event]]
        if on_gpu:  # a kernel belongs to the layer that launched it, whenever it runs
            work = [
                (launched_at.get(e["args"].get("correlation"), e["ts"]), e) for e in spans if e.get("cat") in _ON_GPU
            ]
            work = [(at, event) for at, event in work if call["ts"] <= at < _end(call)]
        else:
            work = [(event["ts"], event) for event in operators]
        outside = _work_outside(operators + waits, times)
        work += [(event["ts"], event) for event in (_while_idle(outside, work) if on_gpu else outside)]
        work.sort(key=lambda each: each[1]["ts"])
        result, done = CallTimes(), call["ts"]
        for at, event in work:
            if _end(event) <= done:  # an operator inside another, or a kernel hidden behind another
                continue
            layer, seconds = layers[bisect.bisect_right(times, at) - 1], (_end(event) - max(event["ts"], done)) / 1e6
            result.busy[layer] += seconds
            result.kernels[event["name"]] += seconds
            result.launches[event["name"]] += 1
            result.idle[layer] += max(event["ts"] - done, 0) / 1e6 if on_gpu else -seconds
            done = _end(event)
        if on_gpu:
            result.idle[""] += max(_end(call) - done, 0) / 1e6
        else:
            for layer, (start, end) in zip(layers, itertools.pairwise(times), strict=False):
                result.idle[layer] += (end - start) / 1e6
        calls.append(result)
    return calls
