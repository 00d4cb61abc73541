"""CUDA graphs: capture a function's kernels once, then replay them all with a single launch."""

import contextlib
import copy
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from .. import runtime
from ..kernels._common import torch_internals
from .driver_graph import new_graph
from .syncs import WouldSync

capture_lock = threading.RLock()  # PyTorch allows one capture at a time
_planless: list[object] = []  # one item for each active `attention_without_plans` block that turned cuDNN attention off
_planless_lock = threading.Lock()


@contextlib.contextmanager
def attention_without_plans() -> Iterator[None]:
    """Run attention on PyTorch's own fused kernels, since cuDNN spends 50 ms building a plan for every new length.

    PyTorch has only a global flag for this. `backend_flags` hides the change, so that other threads keep their graphs.
    """
    flags = torch.backends.cuda
    with _planless_lock:
        if applies := (bool(_planless) or flags.cudnn_sdp_enabled()) and flags.math_sdp_enabled():
            _planless.append(None)
            flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _planless_lock:
            if applies:
                flags.enable_cudnn_sdp(len(_planless) == 1)
                _planless.pop()


def backend_flags() -> tuple[object, ...]:
    """Return the global settings that select kernels. A graph freezes them, so they belong in its cache key."""
    flags = torch.backends.cuda
    precision = getattr(flags.matmul, "fp32_precision", None) or flags.matmul.allow_tf32
    attention = (
        flags.flash_sdp_enabled(),
        flags.mem_efficient_sdp_enabled(),
        flags.cudnn_sdp_enabled() or bool(_planless),
    )
    cudnn = torch.backends.cudnn
    deterministic = cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return precision, attention, runtime.convolutions_allow_tf32(), cudnn.enabled, cudnn.benchmark, deterministic


def global_settings() -> tuple[object, ...]:
    """Return the settings under which a traced graph is valid."""
    return runtime.autocast_state(), backend_flags()


MAX_STREAMS = 6  # in one capture


class _Forks:
    """Holds the streams of a capture, and forks each from the start of the first when it is first used."""

    def __init__(self, streams: list[Any]) -> None:
        self.streams, self.forked, self.start = streams, set[int](), streams[0].record_event()

    def join(self) -> None:
        torch.cuda.set_stream(self.streams[0])
        while self.forked:
            self.streams[0].wait_stream(self.streams[self.forked.pop()])


_forks: ContextVar[_Forks | None] = ContextVar("forks", default=None)


def use_stream(index: int, events: list[Any], kept: object) -> None:
    """In a capture, launch what follows in another of its streams, after these events. `kept` stays alive till then."""
    if forks := _forks.get():
        torch.cuda.set_stream(stream := forks.streams[index])
        for event in [forks.start] * (index > 0 and index not in forks.forked) + events:
            stream.wait_event(event)
        forks.forked |= {index} - {0}


def record_event() -> Any:
    return torch.cuda.current_stream().record_event() if _forks.get() else None


def join_streams(kept: object) -> None:
    """In a capture, go back to its first stream, after all the others. `kept` stays alive till then."""
    if forks := _forks.get():
        forks.join()


@dataclass
class _CaptureStream:
    streams: list[Any]
    first_graph: Any = None  # it owns the memory pool, and keeps it alive


_idle_streams: defaultdict[torch.device, list[_CaptureStream]] = defaultdict(list)


class GraphPool:
    """Captures graphs that share one memory pool, so they must not run concurrently or keep their outputs.

    A graph stores the address of cuBLAS's per-stream workspace, which torch.compile may free at any time. So graphs
    that use cuBLAS need a `persistent` pool, whose stream and memory are never freed and are reused by the next pool.
    """

    def __init__(self, device: torch.device, *, persistent: bool = True) -> None:
        with capture_lock:  # PyTorch recycles streams; few programs use high-priority ones, so ours are rarely shared
            idle = _idle_streams[device] if persistent else []
            self._capture = (
                idle.pop() if idle else _CaptureStream([torch.cuda.Stream(device, -1) for _ in range(MAX_STREAMS)])
            )
        self._owner: GraphPool | None = None  # of a sibling's streams
        if persistent:
            weakref.finalize(self, idle.append, self._capture)

    def sibling(self) -> "GraphPool":
        """Return a pool with the same streams, and with memory of its own, which is freed with it."""
        other = copy.copy(self)
        other._capture, other._owner = _CaptureStream(self._capture.streams), self
        return other

    @contextlib.contextmanager
    def forking(self) -> Iterator[None]:
        """Let `use_stream` fork the current stream, which is being captured, into the pool's other streams."""
        token = _forks.set(forks := _Forks([torch.cuda.current_stream(), *self._capture.streams[1:]]))
        try:
            yield
        finally:
            _forks.reset(token)
            forks.join()

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        """Capture a function that draws no random numbers. Return the graph, and the function's result."""
        (stream, *others), first = self._capture.streams, self._capture.first_graph
        graph, current = new_graph(others), torch.cuda.current_stream(stream.device)
        with capture_lock, torch.cuda.stream(stream), contextlib.ExitStack() as cleanup:
            stream.wait_stream(current)
            cleanup.callback(current.wait_stream, stream)
            if gc.isenabled():  # destroying another graph during a capture would invalidate it
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")
            try:
                with self.forking():
                    result = function()
            finally:
                graph.capture_end()
                self._capture.first_graph = first or graph
        return graph, result


class GraphedCall:
    """Runs and captures a function in its first call. Later calls replay the CUDA graph, and return the same tensors.

    The function may only use tensors whose addresses stay fixed. With `pool=None`, it runs eagerly every time.
    """

    def __init__(self, pool: GraphPool | None) -> None:
        self._pool = pool
        self._graph: Any = None
        self._result: Any = None
        self.would_sync = False  # whether the capture was abandoned because the function syncs with the GPU

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, function: Callable[[], Any]) -> Any:
        if self._graph is not None:
            self._graph.replay()
            return self._result
        result = function()  # also the warm-up, which compiles the kernels
        if self._pool is not None:
            try:
                self._graph, self._result = self._pool.capture(function)
            except WouldSync:
                self._pool, self.would_sync = None, True
            except RuntimeError as error:
                self._pool = None
                runtime.warn_once(f"running without a CUDA graph, as the capture failed: {runtime.describe(error)}")
        return result


class GraphCache:
    """Holds an engine's graphs and their buffers, one entry for each input shape. It evicts the least recently used.

    `pool` is None where CUDA graphs cannot be used. Each key includes the `backend_flags`. Pass `by_flags=False` if the
    engine itself is already specific to those flags.
    """

    def __init__(self, device: torch.device, capacity: int, *, persistent: bool = True, by_flags: bool = True) -> None:
        self._by_flags = by_flags
        self.entries: dict[Hashable, Any] = {}
        self.buckets: dict[Hashable, Any] = {}  # kept apart, so that a run of new shapes does not evict them
        self.pool: GraphPool | None = None
        self.stream: Any = None  # the stream of the latest `exclusive` block
        self.device, self._capacity, self._lock = device, capacity, threading.Lock()
        if runtime.under_zluda(device):
            runtime.warn_once("running without CUDA graphs: they are untested under ZLUDA")
        elif device.type == "cuda":
            self.pool, self._last_use = GraphPool(device, persistent=persistent), torch.cuda.Event()
            # The buffers must not be reused while a replay is still running on them.
            weakref.finalize(self, self._last_use.synchronize).atexit = False

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Serialise replays across threads and streams, because the graphs share their memory."""
        with self._lock:
            if self.pool and self.device.type == "cuda":  # looking a stream up takes as long as a launch
                handle = torch_internals.current_stream_handle(self.device.index)
                if self.stream is None or self.stream.cuda_stream != handle:
                    self.stream = torch.cuda.current_stream(self.device)
                    self._last_use.wait(self.stream)
            try:
                yield
            finally:
                if self.pool:
                    self._last_use.record(self.stream)

    def clear(self) -> None:
        """Drop all graphs. Call it inside `exclusive`."""
        if self.pool and (self.entries or self.buckets):  # a graph may still be running
            self._last_use.record()
            self._last_use.synchronize()
        self.entries, self.buckets = {}, {}

    def has(self, shape: Hashable) -> bool:
        return (shape, self._by_flags and backend_flags()) in self.entries

    def get(self, shape: Hashable, build: Callable[[], Any], *, bucket: bool = False) -> Any:
        """Return the entry for this shape, which `build` makes if there is none."""
        key, entries = (shape, self._by_flags and backend_flags()), self.buckets if bucket else self.entries
        if key not in entries and len(entries) >= self._capacity:
            if self.pool:
                self._last_use.synchronize()  # the evicted graph may still be running
            del entries[next(iter(entries))]
        entry = entries[key] = entries.pop(key) if key in entries else build()
        return entry
