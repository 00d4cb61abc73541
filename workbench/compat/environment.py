"""Workarounds that are environment variables. None of them imports torch."""

import functools
import importlib.util
import ntpath
import os
import posixpath
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from ..patch import Patch
from .workaround import AT_START, COMFY, FORK, SDNEXT, GetMachine, NotNeeded, at_first, at_import, workaround

# HIP_PATH stays: torch does not read it, and Triton finds the HIP SDK through it.
ROCM_VARIABLES = ("ROCM_HOME", "ROCM_PATH", "ROCM_VERSION", "HIP_HOME")
_INSIDE = r"(/([\d.]+|bin|hip|lib|lib64|llvm|opencl))*$"
# PATH as it was before `hide_rocm`. A child process needs it to import torch, and then hides ROCm itself.
original_path: dict[str, str] = {}


def set_variable(patch: Patch, name: str, value: str | None) -> None:
    def put(value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    patch._record(name, functools.partial(put, os.environ.get(name)))
    put(value)


def default_variable(patch: Patch, name: str, value: str) -> None:
    if name in os.environ:
        raise NotNeeded(f"{name} is set already, and stays as it is")
    set_variable(patch, name, value)


def split_path(variables: Mapping[str, str], windows: bool = os.name == "nt") -> list[tuple[str, bool]]:
    """Return each entry of PATH as it is written, and whether it is a folder of ROCm or of the HIP SDK."""

    def plain(path: str) -> str:
        return (ntpath if windows else posixpath).normpath(path.strip().strip('"')).replace("\\", "/").lower()

    named = [plain(variables[name]) for name in ("ROCM_HOME", "ROCM_PATH", "HIP_HOME", "HIP_PATH") if name in variables]
    roots = [re.escape(root) for root in named if re.search("rocm|hip", root)]  # not a shared root, such as /usr
    rocm_folder = re.compile(f"({'|'.join([r'(.*/)?rocm[-0-9.]*', *roots])}){_INSIDE}")

    def is_rocm(entry: str) -> bool:
        own = f"{plain(entry)}/".startswith(f"{plain(sys.prefix)}/")  # keep a Python environment named "rocm"
        return bool(rocm_folder.match(plain(entry))) and not own

    # On Windows, quotes let an entry hold a semicolon.
    entries = re.split(r';(?=(?:[^"]*"[^"]*")*[^"]*$)' if windows else ":", variables.get("PATH", ""))
    return [(entry, is_rocm(entry)) for entry in entries]


@workaround(
    "With ROCm in its variables or on PATH, a CUDA build of torch may try to build extensions for ROCm.",
    COMFY,
    at_import("torch.utils.cpp_extension"),
)
def hide_rocm(patch: Patch, get_machine: GetMachine) -> None:
    entries = split_path(os.environ)
    if any(in_rocm for _, in_rocm in entries):
        original_path["PATH"] = os.environ["PATH"]
        patch._record("the whole PATH", original_path.clear)
        set_variable(patch, "PATH", os.pathsep.join(entry for entry, in_rocm in entries if not in_rocm))
    for name in ROCM_VARIABLES:
        if name in os.environ:
            set_variable(patch, name, None)
    if not patch.changed:
        raise NotNeeded("ROCm is in neither the variables nor PATH")


@workaround(
    "A matmul with a bias goes to cuBLASLt, which needs hipBLASLt kernels that many cards lack.",
    FORK,
    at_first("product with a bias"),
)
def cublaslt_off(patch: Patch, get_machine: GetMachine) -> None:
    if os.environ.get("DISABLE_ADDMM_CUDA_LT") == "1":
        raise NotNeeded("DISABLE_ADDMM_CUDA_LT is 1 already")
    set_variable(patch, "DISABLE_ADDMM_CUDA_LT", "1")


@workaround("ZLUDA compiles for minutes on a first run, which looks like a hang unless it logs.", SDNEXT, AT_START)
def compiler_log(patch: Patch, get_machine: GetMachine) -> None:
    default_variable(patch, "ZLUDA_COMGR_LOG_LEVEL", "1")


@workaround("ZLUDA's NVRTC hands its work to the real one, and must be told where it is.", SDNEXT, at_import("torch"))
def real_nvrtc(patch: Patch, get_machine: GetMachine) -> None:
    spec = importlib.util.find_spec("torch")
    for library in sorted(Path(spec.origin).parent.glob("lib/nvrtc64_*_0.dll")) if spec and spec.origin else ():
        # Some guides overwrite this DLL with ZLUDA's NVRTC. Skip that copy, or it would forward calls to itself.
        if b"ZLUDA_NVRTC_LIB" not in library.read_bytes():
            return default_variable(patch, "ZLUDA_NVRTC_LIB", str(library))
    raise NotNeeded("torch has no NVRTC library of NVIDIA's for Windows")


@workaround(
    "MIOpen searches for a kernel at each new shape, and every clip has a new length.",
    "ROCm/MIOpen issue 3650",
    at_first("convolution"),
)
def miopen_fast_search(patch: Patch, get_machine: GetMachine) -> None:
    default_variable(patch, "MIOPEN_FIND_MODE", "2")


@workaround("On more cards than the listed ones, fused attention runs if asked for.", SDNEXT, at_first("attention"))
def experimental_attention(patch: Patch, get_machine: GetMachine) -> None:
    default_variable(patch, "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")


@workaround("A card that torch was not built for can run the code of its generation's first chip.", SDNEXT, AT_START)
def gfx_override(patch: Patch, get_machine: GetMachine) -> None:
    machine = get_machine()
    if machine.platform != "rocm" or not machine.architecture:
        raise NotNeeded("there is no ROCm card of a known architecture")
    if machine.architecture in machine.targets:
        raise NotNeeded(f"torch was built for {machine.architecture}")
    found = re.fullmatch(r"gfx(1\d)(\d)[0-9a-f]", machine.architecture)
    if not found or f"gfx{found[1]}{found[2]}0" not in machine.targets:
        raise NotNeeded(f"torch was built for neither {machine.architecture} nor a chip like it; use the CPU")
    default_variable(patch, "HSA_OVERRIDE_GFX_VERSION", f"{found[1]}.{found[2]}.0")


@workaround("An operator that MPS lacks runs on the CPU, in place of an error.", SDNEXT, at_import("torch"))
def mps_fallback(patch: Patch, get_machine: GetMachine) -> None:
    default_variable(patch, "PYTORCH_ENABLE_MPS_FALLBACK", "1")
