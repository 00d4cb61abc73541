"""Workarounds that set PyTorch's global flags."""

import functools
from collections.abc import Callable

from ..patch import Patch
from .workaround import (
    COMFY,
    FORK,
    SDNEXT,
    GetMachine,
    NotNeeded,
    active,
    at_first,
    replace,
    torch_internals,
    workaround,
)

# The flags that `hold_switches` pins: for each workaround, its flag and the value that it sets.
_PINNED = {
    "cudnn_off": ("cudnn", False),
    "flash_attention_off": ("flash_attention", False),
    "efficient_attention_off": ("efficient_attention", False),
    "cudnn_attention_off": ("cudnn_attention", False),
    "math_attention_on": ("math_attention", True),
}


def _set_flag(patch: Patch, flag: str, value: object) -> None:
    before = torch_internals().get_flag(flag)
    torch_internals().set_flag(flag, value)
    patch._record(flag, functools.partial(torch_internals().set_flag, flag, before))


def _disable_attention(patch: Patch, name: str) -> None:
    """Turn off one attention kernel. The priority order is saved too, as `sdpa_kernel` reorders disabled kernels."""
    _set_flag(patch, "attention_priority", torch_internals().get_flag("attention_priority"))
    _set_flag(patch, *_PINNED[name])


@workaround(
    "ZLUDA implements little of cuDNN. On ROCm the same flag turns off MIOpen, which searches at each new shape.",
    f"{FORK}; remsky/Kokoro-FastAPI issue 518",
)
def cudnn_off(patch: Patch, get_machine: GetMachine) -> None:
    _set_flag(patch, *_PINNED["cudnn_off"])


@workaround("Flash attention is built for NVIDIA's newer cards, so ZLUDA gets an empty kernel.", FORK)
def flash_attention_off(patch: Patch, get_machine: GetMachine) -> None:
    _disable_attention(patch, "flash_attention_off")


@workaround("Memory-efficient attention prints an error from every thread, and computes nothing.", FORK)
def efficient_attention_off(patch: Patch, get_machine: GetMachine) -> None:
    _disable_attention(patch, "efficient_attention_off")


@workaround("cuDNN's attention has its own flag, which turning cuDNN off does not cover.", FORK)
def cudnn_attention_off(patch: Patch, get_machine: GetMachine) -> None:
    _disable_attention(patch, "cudnn_attention_off")


@workaround("The math back end, which uses plain matmuls, is the only attention that works.", FORK)
def math_attention_on(patch: Patch, get_machine: GetMachine) -> None:
    _set_flag(patch, *_PINNED["math_attention_on"])


def _pinning(setter: Callable[[bool], None], name: str, value: bool) -> Callable[[bool], None]:
    return functools.wraps(setter)(lambda wanted: setter(value if name in active else wanted))


@workaround("Applications and `sdpa_kernel` would turn the disabled back ends on again.", SDNEXT)
def hold_switches(patch: Patch, get_machine: GetMachine) -> None:
    for name, (flag, value) in _PINNED.items():
        for owner, setter in torch_internals().flag_setters(flag):
            replace(patch, owner, setter, _pinning(getattr(owner, setter), name, value))


@workaround(
    "TorchScript's fused kernels crash. Scripted modules still run, copy and save without them.",
    "IAHispano/Applio issue 503",
    at_first("call of each scripted function"),
)
def script_fusion_off(patch: Patch, get_machine: GetMachine) -> None:
    _set_flag(patch, "script_fuser", False)
    _set_flag(patch, "script_fuser_on_gpu", False)


def _configure_dynamo(patch: Patch, name: str, value: bool) -> None:
    config = torch_internals().dynamo().config

    def assign(wanted: object) -> None:
        if getattr(config, name) != wanted:
            setattr(config, name, wanted)

    patch._record(name, functools.partial(assign, getattr(config, name)))
    replace(patch, torch_internals().dynamo_config_entry(name), "default", value)
    assign(value)


@workaround("Where `torch.compile` fails, the code runs uncompiled. This hides real errors too.", COMFY)
def compile_errors_off(patch: Patch, get_machine: GetMachine) -> None:
    _configure_dynamo(patch, "suppress_errors", True)


@workaround("The subgraphs that Dynamo splits off for DistributedDataParallel fail to compile.", COMFY)
def ddp_optimiser_off(patch: Patch, get_machine: GetMachine) -> None:
    _configure_dynamo(patch, "optimize_ddp", False)


@workaround("ZLUDA reports bfloat16 on every card, but Radeons before RDNA3 do not support it.", SDNEXT)
def bfloat16_off(patch: Patch, get_machine: GetMachine) -> None:
    import torch

    architecture = get_machine().architecture or ""
    if not architecture.startswith(("gfx8", "gfx900", "gfx906", "gfx10")):
        raise NotNeeded("the card is not known to be a Radeon from before RDNA3")
    replace(patch, torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
