"""Every use of a private Triton API, except those of its interpreter. Checked on Triton 3.3, 3.6 and 3.9."""

import contextlib
import copy
import functools
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from .torch_internals import without_function_modes

_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "fp32": "fp32"}


class Resources(NamedTuple):
    """The registers and spilled bytes of one thread of a compiled kernel."""

    registers: int
    spilled_bytes: int


def gpu_target(architecture: str) -> GPUTarget:
    """Return the compilation target for a name such as "sm_90" or "gfx1100"."""
    if architecture.startswith("sm_"):
        return GPUTarget("cuda", int(architecture[3:]), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


def active_driver() -> Any:
    """Return Triton's driver.

    We use its `get_current_target`, `get_current_stream` and `utils.get_device_properties`.
    """
    return triton.runtime.driver.active


def uses_amd_backend() -> bool:
    backend = triton.backends.backends.get("amd")
    return bool(backend and backend.driver.is_active())


@functools.cache
def start_hashing() -> threading.Thread:
    """Have a thread compute the hash of Triton's own files, which takes 0.4 s, and which its cache will ask for."""
    modules = [sys.modules.get(f"triton.{name}") for name in ("runtime.cache", "compiler.compiler")]
    function = next(filter(None, (getattr(module, "triton_key", None) for module in modules)), None)
    (thread := threading.Thread(target=function)).start()
    return thread


def compile_kernel(
    kernel: Any, pointer_types: list[str], scalars: tuple[Any, ...], values: tuple[int, ...], aligned: Iterable[int],
    target: GPUTarget, options: dict[str, Any],
) -> tuple[Any, dict[str, int]]:  # fmt: skip
    """Compile without Triton's JIT. Return the compiled kernel, and its constexpr `values` by name."""
    names, types = kernel.arg_names, list(pointer_types)
    given = dict(zip(names[len(types) : -len(values)], scalars, strict=True))
    for name, value in given.items():
        annotation = kernel.fn.__annotations__[name]
        types.append(mangle_type(value) if annotation is triton.language.tensor else _SCALAR_TYPES[annotation.name])
    signature = dict(zip(names, types + ["constexpr"] * len(values), strict=True))
    constants = dict(zip(names[-len(values) :], values, strict=True))
    absent = {name: None for name, value in given.items() if value is None}
    source = ASTSource(kernel, signature, absent | constants, {(at,): [["tt.divisibility", 16]] for at in aligned})
    start_hashing().join()  # or Triton would compute the hash again from the start
    return triton.compile(source, target=target, options=options), constants


def raw_launcher(compiled: Any, device: int) -> Callable[..., None]:
    """Return a function that launches the kernel on the device's current stream.

    It takes the grid, then addresses, then scalars, then a placeholder for each constexpr.
    """
    run, current_stream = compiled.run, active_driver().get_current_stream
    handles = (compiled.function, compiled.packed_metadata, None, None, None)  # no profiler hooks
    return lambda grid, *arguments: run(grid, 1, 1, current_stream(device), *handles, *arguments)


_jit_run = triton.JITFunction.run
_autotuned_run, _time_config = triton.runtime.Autotuner.run, triton.runtime.Autotuner._bench
_SKIPPED_BY_AUTOTUNER = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


@contextlib.contextmanager
def intercept_launches(handler: Callable[..., Any], tune: Callable[..., Any] | None = None) -> Iterator[None]:
    """Redirect each `kernel[grid](*args, **kwargs)` of this thread to `handler(kernel, grid, args, kwargs)`.

    If `tune` is given, a kernel with several `triton.autotune` configs calls `tune(autotuner, args, kwargs)` instead of
    Triton's autotuner, which needs a GPU.
    """
    from triton.runtime.interpreter import InterpretedFunction

    thread, tuning = threading.get_ident(), list[object]()

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if isinstance(kernel, triton.JITFunction) and (threading.get_ident() != thread or warmup or tuning):
            return _jit_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return handler(kernel, grid, args, kwargs)

    def run_autotuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tune and threading.get_ident() == thread and len(tuner.configs) > 1:
            return tune(tuner, args, kwargs)
        return _autotuned_run(tuner, *args, **kwargs)

    def time_undisturbed(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """Time one config with `handler` and torch function modes off, as their overhead could change which wins."""
        tuning.append(tuner)
        try:
            with without_function_modes():
                return _time_config(tuner, *args, **kwargs)
        finally:
            tuning.pop()

    def index(kernel: Any, grid: Any) -> Callable[..., Any]:
        return functools.partial(run, kernel, grid=grid, warmup=False)

    with (
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.multiple(triton.runtime.Autotuner, run=run_autotuned, _bench=time_undisturbed),
        mock.patch.multiple(InterpretedFunction, create=True, run=run, __getitem__=index),  # with TRITON_INTERPRET=1
    ):
        yield


def autotuner_skips(error: BaseException | None) -> bool:
    """Return whether Triton's autotuner would skip a config that raised this error."""
    return type(error).__name__ in _SKIPPED_BY_AUTOTUNER


def configs_of(tuner: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the autotuner's configs that survive pruning for this launch, keyed by a readable description."""
    trial_tuner, name = copy.copy(tuner), tuner.base_fn.__name__
    trial_tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    settings = {config: str(config).replace(", maxnreg: None", "") for config in trial_tuner.prune_configs(kwargs)}
    return {f"{name} with {text.replace(', num_ctas: 1', '')}": config for config, text in settings.items()}


def config_with(config: Any, changes: dict[str, Any]) -> Any:
    """Return a copy of a `triton.Config` with other constants or options. A constant that is None is left out."""
    changed, options = copy.copy(config), changes.keys() & vars(config).keys()
    vars(changed).update({name: changes[name] for name in options})
    constants = config.kwargs | {name: value for name, value in changes.items() if name not in options}
    changed.kwargs = {name: value for name, value in constants.items() if value is not None or name not in changes}
    return changed


def launch_with_config(tuner: Any, args: Any, kwargs: Any, config: Any) -> Any:
    """Launch as the autotuner would once it had chosen `config`. Its real cache is left alone."""
    trial_tuner = copy.copy(tuner)
    trial_tuner.configs, tuner.best_config = [config], config
    return _autotuned_run(trial_tuner, *args, **kwargs)


def launch_after_trials(tuner: Any, args: Any, kwargs: Any, cache: dict[Any, Any], skips: Callable[..., bool]) -> Any:
    """Launch as the autotuner would with `cache` as its cache: on a new key, each config first has a trial run.

    The first config that runs is chosen. A config is passed over if `skips(its error)`.
    """

    def trial(*args: Any, **kwargs: Any) -> list[float]:
        try:
            return _time_config(trial_tuner, *args, **kwargs)
        except Exception as error:
            if not skips(error):
                raise
            return [float("inf")]

    def do_bench(call: Callable[[], None], quantiles: object) -> list[float]:
        for _ in range(2 if tried else 1):  # keep the total odd, so an in-place negation does not cancel
            call()
        tried.append(call)
        return [0.0]

    trial_tuner, tried = copy.copy(tuner), list[object]()
    trial_tuner.cache = cache
    trial_tuner.cache_results = False
    trial_tuner._bench = trial
    trial_tuner.do_bench = do_bench
    result = _autotuned_run(trial_tuner, *args, **kwargs)
    tuner.best_config = trial_tuner.best_config
    return result


def launch_on_gpu(kernel: Any, grid: Any, args: Any, kwargs: Any) -> Any:
    """Carry out an intercepted launch on the GPU, and return the compiled kernel."""
    return _jit_run(kernel, *args, grid=grid, warmup=False, **kwargs)


def cross_compile(kernel: Any, args: Any, kwargs: Any, architecture: str) -> Any:
    """Compile for a GPU that is not present. Triton's JIT specialises on the arguments as it would on that GPU."""
    card = SimpleNamespace(
        get_current_device=lambda: architecture,  # the JIT has one cache per device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: gpu_target(architecture),
    )
    with mock.patch.dict(vars(triton.runtime.driver)):
        triton.runtime.driver.set_active(card)
        return _jit_run(kernel, *args, grid=(1,), warmup=True, **kwargs)


def architecture_of(compiled: Any) -> str:
    target = compiled.metadata.target
    return f"sm_{target.arch}" if target.backend == "cuda" else target.arch


@functools.lru_cache(256)
def resources(compiled: Any) -> Resources:
    """Return a compiled kernel's registers and spills. They are read from the binary, so no GPU is needed."""
    if "amdgcn" in compiled.asm:
        report, patterns = compiled.asm["amdgcn"], (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    else:
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(compiled.asm["cubin"])
            tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
            report = subprocess.check_output([tool, "--dump-resource-usage", binary], text=True)
        patterns = (r"REG:(\d+)", r"STACK:(\d+)")
    return Resources(*(int(re.findall(pattern, report)[0]) for pattern in patterns))
