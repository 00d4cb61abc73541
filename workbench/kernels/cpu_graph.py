"""A CPU's counterpart of a CUDA graph: a decode step's kernels, recorded once and replayed in one native call.

Each kernel takes some tens of microseconds, which is less than Python needs to launch it. In a replay, the threads take
tasks from one queue. A task starts only when all tasks of the earlier kernels are done. So any number of threads can do
the work, and no thread waits for another that has yet to start.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from ._common.numba_launch import Call, fetch_and_add, recording
from ._common.numba_utils import jit, parallel_for
from .attention.cpu import attention_kernel, merge_kernel
from .linear.cpu import gemv_kernel, layer_norm_kernel

_KERNELS = (gemv_kernel, layer_norm_kernel, attention_kernel, merge_kernel)
_WORK_PER_TASK, _MAX_ARGUMENTS = 1 << 16, 11
_MAX_SPINS = 20_000
_yield_core = types.ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", types.int32())
_CLAIMED, _DONE = 0, 16  # the indices of two counters, far enough apart to be on separate cache lines


@intrinsic
def _read(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(types.CPointer(types.int64)))
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(types.int64), emit


@jit
def _work(first: int, last: int, tasks: np.ndarray, arguments: np.ndarray, counters: np.ndarray) -> None:
    claimed, done = np.int64(counters.ctypes.data) + 8 * _CLAIMED, np.int64(counters.ctypes.data) + 8 * _DONE
    index = fetch_and_add(claimed, 1)
    while index < len(tasks):
        kernel, call, start, stop, earlier_tasks = tasks[index]
        spins = 0
        while _read(done) < earlier_tasks:
            spins += 1
            if spins > _MAX_SPINS:  # with more threads than cores, the thread that we wait for may need this core
                _yield_core()
        if kernel == 0:
            gemv_kernel(start, stop, arguments[call])
        elif kernel == 1:
            layer_norm_kernel(start, stop, arguments[call])
        elif kernel == 2:
            attention_kernel(start, stop, arguments[call])
        else:
            merge_kernel(start, stop, arguments[call])
        fetch_and_add(done, 1)
        index = fetch_and_add(claimed, 1)


class CpuGraph:
    """Runs `function` once and records its kernels. The function may only allocate, take views and launch kernels."""

    def __init__(self, function: Callable[[], Any]) -> None:
        token = recording.set(calls := list[Call]())
        try:
            self.result = function()
        finally:
            recording.reset(token)
        self._calls, self._arguments = calls, np.zeros((len(calls), _MAX_ARGUMENTS), np.int64)
        tasks: list[tuple[int, ...]] = []
        for index, (kernel, tiles, work, arguments, _) in enumerate(calls):
            self._arguments[index, : len(arguments)] = arguments
            count, earlier = max(1, min(tiles, work // _WORK_PER_TASK, 16 * torch.get_num_threads())), len(tasks)
            edges = [part * tiles // count for part in range(count + 1)]
            tasks += [(_KERNELS.index(kernel), index, *edges[part : part + 2], earlier) for part in range(count)]
        self._tasks, self._work = np.array(tasks, np.int64), sum(call.work for call in calls)

    def replay(self) -> Any:
        """Run the recorded kernels again, and return the same tensors as the recorded call did."""
        operands = self._tasks, self._arguments, np.zeros(_DONE + 1, np.int64)
        parallel_for("decode step", _work, torch.get_num_threads(), self._work, *operands, openmp=True)
        return self.result
