"""Workarounds that are PyTorch's own switches."""

import functools
from collections.abc import Callable

from ..patch import Patch
from .workaround import COMFY, FORK, SDNEXT, Ask, Needless, active, at_first, replace, workaround

# From a workaround to its getter and setter in torch._C, and the position that it wants.
_HELD = {
    "cudnn_off": ("_get_cudnn_enabled", "_set_cudnn_enabled", False),
    "flash_attention_off": ("_get_flash_sdp_enabled", "_set_sdp_use_flash", False),
    "efficient_attention_off": ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient", False),
    "cudnn_attention_off": ("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn", False),
    "math_attention_on": ("_get_math_sdp_enabled", "_set_sdp_use_math", True),
}


def _switch(patch: Patch, getter: str, setter: str, position: bool) -> None:
    import torch

    before = getattr(torch._C, getter)()
    getattr(torch._C, setter)(position)
    patch._record(setter, lambda: getattr(torch._C, setter)(before))


def _switch_attention(patch: Patch, name: str) -> None:
    """On its way out, `sdpa_kernel` ranks the kernels that are off last, and that would outlast the switch."""
    import torch

    patch._record("priority", functools.partial(torch._C._set_sdp_priority_order, torch._C._get_sdp_priority_order()))
    _switch(patch, *_HELD[name])


@workaround(
    "ZLUDA covers little of cuDNN. On ROCm the same switch turns off MIOpen, and its search at each new shape.",
    f"{FORK}; remsky/Kokoro-FastAPI issue 518",
)
def cudnn_off(patch: Patch, ask: Ask) -> None:
    _switch(patch, *_HELD["cudnn_off"])


@workaround("Flash attention is built for NVIDIA's newer cards, and ZLUDA is given an empty kernel.", FORK)
def flash_attention_off(patch: Patch, ask: Ask) -> None:
    _switch_attention(patch, "flash_attention_off")


@workaround("Memory-efficient attention prints an error from every thread, and computes nothing.", FORK)
def efficient_attention_off(patch: Patch, ask: Ask) -> None:
    _switch_attention(patch, "efficient_attention_off")


@workaround("cuDNN's attention has a switch of its own.", FORK)
def cudnn_attention_off(patch: Patch, ask: Ask) -> None:
    _switch_attention(patch, "cudnn_attention_off")


@workaround("Attention from plain matrix products is the one kind left.", FORK)
def math_attention_on(patch: Patch, ask: Ask) -> None:
    _switch(patch, *_HELD["math_attention_on"])


def _guarded(setter: Callable[[bool], None], name: str, position: bool) -> Callable[[bool], None]:
    return functools.wraps(setter)(lambda wanted: setter(position if name in active else wanted))


@workaround("Applications and `sdpa_kernel` would move the switches above back.", SDNEXT)
def hold_switches(patch: Patch, ask: Ask) -> None:
    import torch

    for name, (_, setter, position) in _HELD.items():
        replace(patch, torch._C, setter, _guarded(getattr(torch._C, setter), name, position))
    enabled = vars(type(torch.backends.cudnn))["enabled"]  # it keeps the setter that it was made with
    replace(patch, enabled, "setter", torch._C._set_cudnn_enabled)


@workaround(
    "TorchScript's fused kernels crash. Scripted modules still run, copy and save without them.",
    "IAHispano/Applio issue 503",
    at_first("call of each scripted function"),
)
def script_fusion_off(patch: Patch, ask: Ask) -> None:
    _switch(patch, "_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled", False)
    _switch(patch, "_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu", False)


def _configure_dynamo(patch: Patch, name: str, value: bool) -> None:
    from torch._dynamo import config

    def assign(wanted: object) -> None:
        if getattr(config, name) != wanted:
            setattr(config, name, wanted)

    patch._record(name, functools.partial(assign, getattr(config, name)))
    # In newer torch, an assignment holds for one thread or notebook cell alone. The default holds for all.
    replace(patch, config._config[name], "default", value)  # type: ignore[attr-defined]
    assign(value)


@workaround("Where `torch.compile` fails, the code runs uncompiled. This hides real errors too.", COMFY)
def compile_errors_off(patch: Patch, ask: Ask) -> None:
    _configure_dynamo(patch, "suppress_errors", True)


@workaround("Compiling the pieces that Dynamo cuts for DistributedDataParallel fails.", COMFY)
def ddp_optimiser_off(patch: Patch, ask: Ask) -> None:
    _configure_dynamo(patch, "optimize_ddp", False)


@workaround("ZLUDA claims bfloat16 on every card, and Radeons before RDNA3 have none.", SDNEXT)
def bfloat16_off(patch: Patch, ask: Ask) -> None:
    import torch

    architecture = ask().architecture or ""
    if not architecture.startswith(("gfx8", "gfx900", "gfx906", "gfx10")):
        raise Needless("the card is not known to be a Radeon from before RDNA3")
    replace(patch, torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
