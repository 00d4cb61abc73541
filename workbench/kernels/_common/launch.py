"""Compiles Triton kernels, for this GPU or a named one, and launches them.

`kernel[grid](...)` would inspect every argument on every call, and compile again when a length turns out to be 1
or a multiple of 16. Here a variant depends on types and constants alone, and a launch costs a dictionary look-up.

A kernel's parameters are its pointers, then its integers (annotated tl.int32 or tl.int64), then its constants. The
last two constants are filled in here: LANES, the threads in a program, and NVIDIA, whether PTX may be inlined.
"""

import functools
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ... import runtime

_TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_loaded: dict[tuple[object, ...], Any] = {}


class Resources(NamedTuple):
    """What one thread of a compiled kernel needs."""

    registers: int
    spilled_bytes: int


def target_named(architecture: str) -> GPUTarget:
    """The target for a name such as "sm_90" or "gfx1100"."""
    if architecture.startswith("sm_"):
        return GPUTarget("cuda", int(architecture[3:]), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


@functools.cache
def _target_of(device: int) -> GPUTarget:
    try:
        with torch.cuda.device(device):
            return triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds and loads a C module for its driver
        raise runtime.BackendError(f"Triton could not build its driver ({runtime.describe(error)})") from error


def lanes_a_warp(device: torch.device) -> int:
    """For a kernel whose buffers or grid depend on LANES.

    It must come from the target that the kernel is compiled for: under ZLUDA, torch reports 32 on cards that have 64.
    """
    return _target_of(device.index).warp_size if device.type == "cuda" and not runtime.interpreting() else 32


@functools.cache
def can_start_early(device: torch.device) -> bool:
    """Whether a kernel may start while the last one runs: NVIDIA's programmatic dependent launch, since Hopper."""
    if device.type != "cuda" or torch.version.hip or runtime.under_zluda(device):
        return False
    versions = [tuple(map(int, text.split(".")[:2])) for text in (triton.__version__, torch.version.cuda or "0")]
    return versions[0] >= (3, 6) and versions[1] >= (12, 3) and torch.cuda.get_device_capability(device) >= (9, 0)


def resources(compiled: Any) -> Resources:
    """Read from the binary, so that it needs no GPU."""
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


class Launch(NamedTuple):
    """One call of a kernel, ready to run."""

    kernel: Any
    programs: int
    tensors: tuple[torch.Tensor, ...]
    integers: tuple[int, ...]
    constants: tuple[int, ...]
    warps: int
    aligned: tuple[int, ...] = ()  # which of the tensors start on 16 bytes
    early: bool = False  # it may read what no recent kernel writes, and then calls `wait_for_inputs`

    def compile(self, target: GPUTarget, *, nvidia: bool = True) -> Any:
        """Compile for any target, and log it. Only the types of the tensors matter."""
        names = self.kernel.arg_names
        values = (*self.constants, self.warps * target.warp_size, nvidia and target.backend == "cuda")
        constants = dict(zip(names[-len(values) :], values, strict=True))
        types = ["*" + _TYPE_NAMES[tensor.dtype] for tensor in self.tensors]
        for name in names[len(types) : -len(values)]:
            types.append(f"i{self.kernel.fn.__annotations__[name].primitive_bitwidth}")
        signature = dict(zip(names, types + ["constexpr"] * len(values), strict=True))
        alignment = {(index,): [["tt.divisibility", 16]] for index in self.aligned}

        began = time.perf_counter()
        source = ASTSource(self.kernel, signature, constants, alignment)
        # From Triton 3.10, multiplies and adds are fused only on request. Unfused, Snake takes a third more work.
        options = {"num_warps": self.warps, "num_stages": 1, "enable_fp_fusion": True}
        options |= {"launch_pdl": True} if self.early else {}
        compiled = triton.compile(source, target=target, options=options)
        settings = {"type": types[0][1:], "warps": self.warps, **{name.lower(): constants[name] for name in constants}}
        where = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
        runtime.log_compilation(runtime.Compilation(self.kernel.__name__, where, settings, time.perf_counter() - began))
        return compiled

    def _load(self, device: int) -> Any:
        target = _target_of(device)
        try:
            with torch.cuda.device(device):
                compiled = self.compile(target, nvidia=not runtime.under_zluda(torch.device("cuda", device)))
                compiled[1, 1, 1]  # builds Triton's launcher, which needs a C compiler, and loads the binary
        except Exception as error:
            message = f"Triton could not build {self.kernel.__name__} ({runtime.describe(error)})"
            raise runtime.BackendError(message) from error
        return compiled

    def bind(self) -> Callable[..., None]:
        """A function that does this launch on any tensors of the same layout, in their device's current stream."""
        programs, numbers = self.programs, (*self.integers, *self.constants, self.warps * 32, False)
        if runtime.interpreting():
            interpreted = self.kernel[(programs,)]
            return lambda *tensors: interpreted(*tensors, *numbers)
        device = self.tensors[0].get_device()
        key = (self.kernel.fn, device, self.constants, self.warps, self.aligned, *[t.dtype for t in self.tensors])
        if key not in _loaded:
            _loaded[key] = self._load(device)
        compiled = _loaded[key]
        try:
            launcher, stream_of = compiled.run, triton.runtime.driver.active.get_current_stream
            handles = (compiled.function, compiled.packed_metadata, None, None, None)  # no profiler hooks
        except AttributeError as error:
            message = f"Triton {triton.__version__} has changed how a kernel is launched ({runtime.describe(error)})"
            raise runtime.BackendError(message) from error
        current_device, address, name = torch.cuda.current_device, torch.Tensor.data_ptr, self.kernel.__name__

        def launch(*tensors: torch.Tensor) -> None:
            # The launcher wants a place for every constant, and ignores what is in it.
            try:
                if current_device() == device:
                    return launcher(programs, 1, 1, stream_of(device), *handles, *map(address, tensors), *numbers)
                with torch.cuda.device(device):
                    return launcher(programs, 1, 1, stream_of(device), *handles, *map(address, tensors), *numbers)
            except (RuntimeError, TypeError) as error:  # another build's launcher may take other arguments
                message = f"Triton could not launch {name} ({runtime.describe(error)})"
                raise runtime.BackendError(message) from error

        return launch

    def run(self) -> None:
        self.bind()(*self.tensors)
