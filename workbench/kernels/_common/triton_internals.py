"""Every use of a private Triton API. Checked on Triton 3.3, 3.6 and 3.9."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "fp32": "fp32"}


class Resources(NamedTuple):
    """What one thread of a compiled kernel needs."""

    registers: int
    spilled_bytes: int


def gpu_target(architecture: str) -> GPUTarget:
    """The compilation target for a name such as "sm_90" or "gfx1100"."""
    if architecture.startswith("sm_"):
        return GPUTarget("cuda", int(architecture[3:]), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


def active_driver() -> Any:
    """It has `get_current_target()`, `get_current_stream(device)` and `utils.get_device_properties(device)`."""
    return triton.runtime.driver.active


def uses_amd_backend() -> bool:
    backend = triton.backends.backends.get("amd")
    return bool(backend and backend.driver.is_active())


def compile_kernel(
    kernel: Any, pointer_types: list[str], values: tuple[int, ...], aligned: Iterable[int], target: GPUTarget,
    options: dict[str, Any],
) -> tuple[Any, dict[str, int]]:  # fmt: skip
    """Compile without Triton's JIT. Returns the compiled kernel, and its constexpr `values` by name."""
    names, types = kernel.arg_names, list(pointer_types)
    types += [_SCALAR_TYPES[kernel.fn.__annotations__[name].name] for name in names[len(types) : -len(values)]]
    signature = dict(zip(names, types + ["constexpr"] * len(values), strict=True))
    constants = dict(zip(names[-len(values) :], values, strict=True))
    source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
    return triton.compile(source, target=target, options=options), constants


def raw_launcher(compiled: Any, grid: int, device: int) -> Callable[..., None]:
    """A function that launches on the device's current stream.

    It takes addresses, then scalars, then a placeholder for each constexpr.
    """
    run, current_stream = compiled.run, active_driver().get_current_stream
    handles = (compiled.function, compiled.packed_metadata, None, None, None)  # no profiler hooks
    return lambda *arguments: run(grid, 1, 1, current_stream(device), *handles, *arguments)


def resources(compiled: Any) -> Resources:
    """Read from the compiled binary, so no GPU is needed."""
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
