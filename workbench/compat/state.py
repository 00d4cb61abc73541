"""The variables and flags that workarounds change, as they are now."""

import os
from collections.abc import Callable

from .environment import ROCM_VARIABLES, split_path
from .operators import FFT

# A report holds these and no others.
VARIABLES = (
    *ROCM_VARIABLES, "HIP_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    "DISABLE_ADDMM_CUDA_LT", "ZLUDA_COMGR_LOG_LEVEL", "ZLUDA_NVRTC_LIB", "ZLUDA_CC", "ZLUDA_SM",
    "MIOPEN_FIND_MODE", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "HSA_OVERRIDE_GFX_VERSION",
    "PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_JIT", "TRITON_OVERRIDE_ARCH", "TRITON_INTERPRET",
)  # fmt: skip


def _private(read: Callable[..., object], *arguments: str) -> object:
    try:
        return read(*arguments)
    except AttributeError:
        return None


def _cuda_kernels(operator: str) -> int:
    import torch

    kernels = torch._C._dispatch_dump(f"aten::{operator}").splitlines()
    return sum(line.startswith(("CUDA:", "CUDA (")) for line in kernels)


def settings() -> dict[str, object]:
    """Each variable and flag that a workaround can change, by name. It is None if unset, or gone from this torch."""
    import torch
    from torch._dynamo import config

    cuda, core = torch.backends.cuda, torch._C
    found: dict[str, object] = {name: os.environ.get(name) for name in VARIABLES}
    found["ROCm's folders on PATH"] = sum(theirs for _, theirs in split_path(os.environ))
    found |= {
        "cuDNN": torch.backends.cudnn.enabled,
        "flash attention": cuda.flash_sdp_enabled(),
        "memory-efficient attention": cuda.mem_efficient_sdp_enabled(),
        "cuDNN attention": cuda.cudnn_sdp_enabled(),
        "math attention": cuda.math_sdp_enabled(),
        "order of attention kernels": _private(lambda: tuple(core._get_sdp_priority_order())),
        "switches are held": _private(lambda: hasattr(core._set_sdp_use_flash, "__wrapped__")),
        "TorchScript fuses on a GPU": _private(lambda: core._jit_texpr_fuser_enabled() and core._jit_can_fuse_on_gpu()),
        "Dynamo suppresses errors": _private(lambda: config.suppress_errors),
        "Dynamo optimises DDP": _private(lambda: config.optimize_ddp),
        "memory can be pinned": "pin_memory" not in vars(torch.Tensor),
    }
    for name in (*FFT, "topk"):
        found[f"CUDA kernels for {name}"] = _private(_cuda_kernels, name)
    return found
