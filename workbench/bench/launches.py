"""Watches the Triton kernels that a function launches. Those on CPU tensors are cross-compiled and interpreted."""

import contextlib
import functools
import inspect
import linecache
import math
import operator
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from .. import runtime
from ..kernels._common.torch_internals import leaves_of, tensors_in
from ..runtime import NO_GPU, finds_no_gpu
from .cards import CARDS, TritonKernel, inspect_kernel

MAX_INTERPRETED_PROGRAMS = 20_000  # per launch. Each takes a millisecond or more
LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parent.parent))


class CannotRun(Exception):
    """Raised when a function or a kernel launch cannot be checked. The message gives the whole reason."""


def _user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the line number and source of the first frame that is not in a library, or "" if all are."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith(LIBRARIES) and (line := linecache.getline(file, number).strip()):
            return f"line {number} of {frame.f_code.co_name}, `{line}`"
    return ""


def explain(error: BaseException) -> str:
    """Return an exception as one line, with the user's line that raised it. Triton's wrappers are removed."""
    place = ""
    while True:
        if line := _user_line(reversed(list(traceback.walk_tb(error.__traceback__)))):
            place = line
        if (node := getattr(error, "node", None)) and (source := getattr(error, "src", None)):  # a CompilationError
            place = f"`{source.splitlines()[node.lineno - 1].strip()}`"
        if error.__cause__ is None or not type(error).__module__.startswith("triton"):
            break
        error = error.__cause__
    if isinstance(error, CannotRun):
        return str(error)
    text = NO_GPU if finds_no_gpu(error) else getattr(error, "error_message", None) or runtime.describe(error)
    return f"{text.rstrip('.')}, at {place}" if place else text


class Launched(NamedTuple):
    compiled: Any
    card: str
    programs: int
    nbytes: int
    replay: Callable[[], object] | None  # repeats the launch; None unless it ran on a GPU


def unique_bytes(value: object) -> int:
    """Return the total size of the tensors in `value`, counting each once, and a broadcast one at its stored size."""
    sizes = {t.data_ptr(): min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors_in(value)}
    return sum(sizes.values())


class Autotuning:
    """Makes `triton.autotune` deterministic. Its own choice depends on the card, the input and timing noise.

    The config named `wanted` is chosen wherever it is offered, and elsewhere the first that can run. With `trials`,
    the autotuner's trial runs come first, as in the first call of a process.
    """

    def __init__(self, wanted: str = "", *, trials: bool = False) -> None:
        self._wanted, self.trials = wanted, trials
        self._caches: dict[object, dict[Any, Any]] = {}
        self.offered: list[str] = []
        self.chosen: list[str] = []
        self.autotuners: dict[Any, list[Any]] = {}  # each with the configs that pruning leaves

    def launch(self, tuner: Any, args: Any, kwargs: Any) -> Any:
        from ..kernels._common import triton_internals

        def skips(error: Exception) -> bool:
            return triton_internals.autotuner_skips(error.__cause__ if isinstance(error, CannotRun) else error)

        if self.trials:
            cache = self._caches.setdefault(tuner, {})
            return triton_internals.launch_after_trials(tuner, args, kwargs, cache, skips)
        configs = triton_internals.configs_of(tuner, args, kwargs)
        self.autotuners[tuner] = list(configs.values())
        self.offered += [name for name in configs if name not in self.offered]
        for name in (order := sorted(configs, key=lambda name: name != self._wanted)):
            self.chosen.append(name)
            try:
                return triton_internals.launch_with_config(tuner, args, kwargs, configs[name])
            except Exception as error:
                if name == order[-1] or not skips(error):
                    raise
                self.chosen.pop()


class Launches:
    """Records what one call of a function launches.

    With no `autotuning`, Triton's autotuner chooses, which needs a GPU. With no `card`, a kernel on CPU tensors is
    only interpreted.
    """

    def __init__(self, card: str | None, autotuning: Autotuning | None = None, *, reverse: bool = False) -> None:
        self._card, self._tune, self._reverse = card, autotuning.launch if autotuning else None, reverse
        self.launched: dict[int, Launched] = {}  # the last launch of each compiled kernel
        self.faults: dict[object, Any] = {}  # the worst that the interpreter's sanitizer found for each line and kind
        self.interpreted = False

    def kernels(self) -> list[TritonKernel]:
        """Return the kernels that were launched.

        A kernel that is too large for the card is left out if another one ran, as an autotuner will have skipped it.
        """
        kernels = [inspect_kernel(*launch[:4]) for launch in self.launched.values()]
        return [kernel for kernel in kernels if kernel.occupancy != 0] or kernels

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        if runtime.import_problem("triton"):
            yield
            return
        from ..kernels._common import launch, triton_internals

        launch.observers.append(self._observe_ours)
        try:
            with triton_internals.intercept_launches(self._launch, self._tune):
                yield
        finally:
            launch.observers.remove(self._observe_ours)

    def _observe_ours(self, launch: Any, compiled: Any) -> None:
        card = torch.cuda.get_device_name(launch.tensors[0].device)
        self.launched[id(compiled)] = Launched(compiled, card, launch.grid, unique_bytes(launch.tensors), launch.run)

    def _launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from ..kernels._common import triton_internals

        signature = inspect.signature(kernel.fn)  # other keywords are options, such as num_warps
        bound = signature.bind(*args, **{key: value for key, value in kwargs.items() if key in signature.parameters})
        bound.apply_defaults()
        grid = tuple(grid(dict(bound.arguments)) if callable(grid) else grid)
        try:
            grid = tuple(map(operator.index, grid))
        except TypeError:
            raise CannotRun(f"the grid of {kernel.fn.__name__} must be integers, and is {grid}") from None
        tensors = tensors_in([getattr(leaf, "base", leaf) for leaf in leaves_of(dict(bound.arguments))])
        size = (math.prod(grid), unique_bytes(tensors))
        if any(tensor.is_cuda for tensor in tensors) and not runtime.interpreting():
            replay = functools.partial(triton_internals.launch_on_gpu, kernel, grid, args, kwargs)
            compiled = replay()
            self.launched[id(compiled)] = Launched(compiled, torch.cuda.get_device_name(), *size, replay)
            return compiled
        if size[0] > MAX_INTERPRETED_PROGRAMS:
            raise CannotRun(
                f"{kernel.fn.__name__} has {size[0]} programs, and the interpreter takes {MAX_INTERPRETED_PROGRAMS} at "
                "most: with no GPU, use a smaller input"
            )
        card = None if runtime.interpreting() else self._card
        compiled, tf32 = self._compile(kernel, args, kwargs, card, size) if card else (None, False)
        self._interpret(kernel, dict(bound.arguments), grid, tf32)
        return compiled

    def _compile(self, kernel: Any, args: Any, kwargs: Any, card: str, size: tuple[int, int]) -> tuple[Any, bool]:
        """Cross-compile a kernel for the card. Return it, and whether it multiplies in TF32."""
        from triton import OutOfResources

        from ..kernels._common.triton_internals import cross_compile

        name = kernel.fn.__name__
        try:
            with warnings.catch_warnings():  # Triton 3.9 announces a default of its next version
                warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
                compiled = cross_compile(kernel, args, kwargs, CARDS[card].architecture)
        except Exception as error:
            raise CannotRun(f"{name} does not compile for the {card}: {explain(error)}") from error
        self.launched[id(compiled)] = Launched(compiled, card, *size, None)
        if (found := inspect_kernel(compiled, card, *size)).occupancy == 0:
            needs = (
                f"{found.shared_bytes} bytes of shared memory"
                if "shared" in found.limited_by
                else f"{found.warps} warps"
            )
            message = f"{name} is out of resources on the {card}: a program cannot have {needs}"
            raise CannotRun(message) from OutOfResources(needs, "less", found.limited_by)
        return compiled, found.uses_tf32

    def _interpret(self, kernel: Any, arguments: dict[str, Any], grid: tuple[int, ...], tf32: bool) -> None:
        from ..kernels._common.triton_interpreter import interpret
        from ..kernels._common.triton_sanitizer import Sanitizer

        self.interpreted, name = True, kernel.fn.__name__
        sanitizer = Sanitizer(arguments, lambda: _user_line(traceback.walk_stack(inspect.currentframe())) or name)
        try:
            interpret(kernel.fn, arguments, grid, sanitizer, reverse=self._reverse, tf32=tf32)
        except Exception as error:
            raise CannotRun(f"{name} fails in Triton's interpreter: {explain(error)}") from error
        finally:
            for key, fault in sanitizer.faults().items():
                self.faults[key] = max(fault, self.faults.get(key, fault))
