"""Workarounds for Triton and ONNX Runtime."""

import ctypes
import functools
import importlib
import os
from typing import Any

from ..patch import Patch
from .environment import default_variable
from .workaround import COMFY, SDNEXT, GetMachine, NotNeeded, replace, torch_internals, workaround

_ZLUDA = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_STREAM = 1  # ZLUDA's object-kind code for a stream


def _hip_driver(get_machine: GetMachine) -> Any:
    """Return Triton's driver if it talks to HIP directly. Otherwise raise NotNeeded, so NVIDIA's is never patched."""
    from .. import runtime

    if get_machine().platform != "zluda":
        raise NotNeeded("there is no ZLUDA card")
    if problem := runtime.import_problem("triton"):
        raise NotNeeded(problem)
    try:
        from ..kernels._common import triton_internals

        if triton_internals.uses_amd_backend():
            return triton_internals.active_driver()
    except Exception as error:  # it builds and loads a C module
        raise NotNeeded(f"Triton's AMD back end does not start ({runtime.describe(error)})") from error
    raise NotNeeded("Triton is not using its AMD back end")


class _Properties:
    def __init__(self, real: object, architecture: str) -> None:
        self._real, self.gcnArchName = real, architecture

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@workaround("The card looks like NVIDIA's, so Triton and Inductor are told its architecture.", f"{COMFY}; {SDNEXT}")
def triton_architecture(patch: Patch, get_machine: GetMachine) -> None:
    import torch

    _hip_driver(get_machine)
    chosen = os.environ.get("TRITON_OVERRIDE_ARCH")
    if not (architecture := chosen or get_machine().architecture):
        raise NotNeeded("the card's architecture is not known; set TRITON_OVERRIDE_ARCH")
    if not chosen:
        default_variable(patch, "TRITON_OVERRIDE_ARCH", architecture)
    real = torch.cuda.get_device_properties
    replace(patch, torch.cuda, "get_device_properties", lambda device=None: _Properties(real(device), architecture))


class _HipObject(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("handle", ctypes.c_uint64))


@workaround("Triton's AMD back end launches through HIP, which cannot use ZLUDA's handle of a stream.", SDNEXT)
def hip_stream(patch: Patch, get_machine: GetMachine) -> None:
    driver = _hip_driver(get_machine)
    try:
        convert = ctypes.CDLL(_ZLUDA).zluda_get_hip_object
    except (OSError, AttributeError):
        raise NotNeeded("this ZLUDA has no zluda_get_hip_object") from None
    convert.restype, convert.argtypes = _HipObject, (ctypes.c_void_p, ctypes.c_int)
    real = driver.get_current_stream

    def stream(device: int) -> int:
        result = convert(real(device), _STREAM)
        if result.status:
            raise RuntimeError(f"ZLUDA gave error {result.status} for the HIP stream of cuda:{device}")
        return result.handle

    replace(patch, driver, "get_current_stream", stream)
    for owner, name in torch_internals().inductor_stream_getters():
        replace(patch, owner, name, staticmethod(stream) if isinstance(owner, type) else stream)


@workaround("The HIP SDK for Windows reports a memory bus width of 0, and Inductor divides by it.", SDNEXT)
def triton_bus_width(patch: Patch, get_machine: GetMachine) -> None:
    utilities = _hip_driver(get_machine).utils
    real = utilities.get_device_properties

    def properties(device: int) -> dict[str, Any]:
        found = real(device)
        return {**found, "mem_bus_width": found["mem_bus_width"] or 128}

    replace(patch, utilities, "get_device_properties", properties)


@workaround("ONNX Runtime's GPU providers would go through ZLUDA too.", COMFY)
def onnx_on_cpu(patch: Patch, get_machine: GetMachine) -> None:
    try:
        onnx = importlib.import_module("onnxruntime")
    except (ImportError, OSError):
        raise NotNeeded("ONNX Runtime cannot be imported") from None
    start, available = onnx.InferenceSession.__init__, onnx.get_available_providers

    def allowed(provider: Any) -> bool:
        return not (provider if isinstance(provider, str) else provider[0]).startswith(("CUDA", "Tensorrt", "NvTensor"))

    @functools.wraps(start)
    def without_cuda(
        self: Any, path_or_bytes: Any, sess_options: Any = None, providers: Any = None, provider_options: Any = None,
        **more: Any,
    ) -> None:  # fmt: skip
        kept = [index for index, provider in enumerate(providers or ()) if allowed(provider)]
        options = [provider_options[index] for index in kept] if provider_options and kept else None
        providers = [providers[index] for index in kept] or ["CPUExecutionProvider"]
        start(self, path_or_bytes, sess_options, providers, options, **more)

    replace(patch, onnx.InferenceSession, "__init__", without_cuda)
    replace(patch, onnx, "get_available_providers", lambda: list(filter(allowed, available())))
