"""Compiles runs of PyTorch's operators with Inductor, in another process, while the model goes on running.

Inductor changes global state as it compiles, and rewinds the random generators, so it cannot share our process. It is
given the ATen operators of one run, at one shape, as source code. Its result is cached on disk under that code's hash.
"""

import atexit
import hashlib
import json
import os
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Container, Sequence
from concurrent import futures
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import runtime
from ..kernels._common import torch_internals
from .syncs import waits_for_gpu

_MIN_KERNELS = 2
_MAX_JOBS = 500  # in one process, or a server whose lengths all recur would compile for hours


class Recording(NamedTuple):
    source: str  # it defines `run`, and `inputs`, the shape, strides and dtype of each of its arguments
    weights: list[Tensor]  # the last arguments of `run`


class _Recorder:
    def __init__(self, inputs: Sequence[Tensor], weights: Container[int], device: torch.device) -> None:
        self.arguments, self.lines, self.kernels, self.is_complete = list[Tensor](), list[str](), 0, True
        self._names, self._weights, self._device = WeakIdKeyDictionary(), weights, device
        for each in inputs:
            self._add_argument(each)

    def _add_argument(self, tensor: Tensor) -> None:
        self._names[tensor] = f"x{len(self.arguments)}"
        self.arguments.append(tensor)

    def spell(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if value.device != self._device and not value.ndim:  # a kernel takes it by value
                return f"torch.full([], {self.spell(value.item())}, dtype={value.dtype}, device=device)"
            if value not in self._names:
                self.is_complete &= id(value) in self._weights and value.device == self._device
                self._add_argument(value)
            return self._names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.spell, value))}]"
        if isinstance(value, float | complex):
            return f"{type(value).__name__}({str(value)!r})"
        return f"torch.device('{value.type}')" if isinstance(value, torch.device) else repr(value)

    def __call__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if all(each.device != self._device for each in torch_internals.tensors_in((args, result))):
            return result  # arithmetic on sizes, which is the same in every call of this shape
        # An empty tensor is there for a kernel that PyTorch does not see, and Python may branch on a number.
        self.is_complete &= operator.namespace == "aten" and not waits_for_gpu(operator, args, kwargs)
        self.is_complete &= "empty" not in operator.name() or not result.numel()
        self.is_complete &= not isinstance(result, Number)
        given = [*map(self.spell, args), *(f"{key}={self.spell(value)}" for key, value in kwargs.items())]
        self.lines.append(f"    {(name := f'v{len(self.lines)}')} = torch.ops.{operator}({', '.join(given)})")
        self.kernels += not operator.is_view
        for index, each in enumerate(result) if isinstance(result, tuple | list) else [(None, result)]:
            if isinstance(each, Tensor):
                self._names[each] = name if index is None else f"{name}[{index}]"
        return result


def record(
    function: Callable[[], Any], inputs: Sequence[Tensor], weights: Container[int], device: torch.device
) -> tuple[Any, Recording | None]:
    """Return a function's result, and code that computes its tensors on the device, if that is worth compiling.

    Besides `inputs`, the function may read the tensors whose ids are in `weights`.
    """
    leave = torch_internals.push_transparent_mode(recorder := _Recorder(inputs, weights, device))
    try:
        result = function()
    finally:
        leave()
    outputs = recorder.spell([each for each in torch_internals.tensors_in(result) if each.device == device])
    if not recorder.is_complete or recorder.kernels < _MIN_KERNELS:
        return result, None
    examples = [f"    ({tuple(x.shape)}, {x.stride()}, {x.dtype})," for x in recorder.arguments]
    lines = [
        f"# torch {torch.__version__} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}",
        f"device, allows_tf32 = {str(device)!r}, {runtime.matmuls_allow_tf32()}",
        *("inputs = [", *examples, "]"),
        f"def run({', '.join(f'x{index}' for index in range(len(examples)))}):",
        *(*recorder.lines, f"    return {outputs}\n"),
    ]
    return result, Recording("\n".join(lines), recorder.arguments[len(inputs) :])


def compile_sources() -> None:
    """Compile each source on the standard input to its path. This is the other process, and it goes on after errors."""
    for path, source in json.load(sys.stdin):
        try:
            exec(source, found := dict[str, Any](torch=torch))
            device, torch.backends.cuda.matmul.allow_tf32 = torch.device(found["device"]), found["allows_tf32"]
            with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
                torch_internals.compile_to_file(found["run"], found["inputs"], device, path)
        except Exception:
            traceback.print_exc()


class _Compiler:
    """Queues recordings for a thread, which has each batch of them compiled by one process, and loads the results."""

    def __init__(self) -> None:
        self.jobs: dict[str, futures.Future[Any]] = {}  # the compiled function of each source
        self._queue, self._lock = queue.SimpleQueue[str](), threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, sources: Sequence[str]) -> list[futures.Future[Any]]:
        with self._lock:
            for source in dict.fromkeys(each for each in sources if each not in self.jobs):
                self.jobs[source] = futures.Future()
                self._queue.put(source)
            if self._thread is None and sources:
                self._thread = threading.Thread(target=self._serve, name="workbench-inductor", daemon=True)
                self._thread.start()
            return [self.jobs[source] for source in sources]

    def _serve(self) -> None:
        while True:
            sources = [self._queue.get()]
            with self._lock:
                sources += [self._queue.get() for _ in range(self._queue.qsize())]
            try:
                self._compile(sources)
            except Exception as error:
                for job in [self.jobs[source] for source in sources if not self.jobs[source].done()]:
                    job.set_exception(error)

    def _compile(self, sources: list[str]) -> None:
        folder, errors = torch_internals.inductor_folder() / "workbench", ""
        paths = {source: folder / hashlib.sha256(source.encode()).hexdigest() for source in sources}
        if missing := [(str(path), source) for source, path in paths.items() if not path.exists()]:
            folder.mkdir(exist_ok=True)
            code = f"import sys; sys.path[:] = {list(map(str, sys.path))}; import {__name__} as m; m.compile_sources()"
            pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            # In a session of its own, it outlives a Ctrl-C that is meant for a notebook's cell.
            with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as child:
                atexit.register(child.kill)
                errors = child.communicate(json.dumps(missing).encode())[1].decode(errors="replace")
                atexit.unregister(child.kill)
        for source, path in paths.items():
            if path.exists():
                self.jobs[source].set_result(torch_internals.load_compiled(path))
            else:
                self.jobs[source].set_exception(
                    RuntimeError(errors.strip().rpartition("Error: ")[2].partition("\n")[0])
                )


_compiler = _Compiler()
submit = _compiler.submit


def is_available() -> bool:
    """Return whether we can start the compiler. In a frozen program, `sys.executable` is the program itself."""
    is_off = "1" in (os.environ.get("TORCH_COMPILE_DISABLE"), os.environ.get("TORCHDYNAMO_DISABLE"))
    return torch_internals.has_standalone_inductor() and not is_off and not getattr(sys, "frozen", False)


def is_full() -> bool:
    return len(_compiler.jobs) >= _MAX_JOBS


def wait() -> None:
    """Wait until all that has been submitted is compiled. A benchmark calls this before it times a model."""
    futures.wait(list(_compiler.jobs.values()))
