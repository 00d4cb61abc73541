"""Detects the platform (CUDA, ZLUDA, ROCm, MPS or CPU), its devices and the installed versions."""

import contextlib
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .. import __version__

# Desktop cards only: a mobile part with the same number is often another chip.
_ARCHITECTURES = {
    "RX 9070": "gfx1201", "RX 9060": "gfx1200",
    "RX 7900": "gfx1100", "RX 7[78]00": "gfx1101", "RX 76[05]0": "gfx1102", "7[68]0M": "gfx1103",
    "RX 6(800|9[05]0)": "gfx1030", "RX 67[05]0": "gfx1031", "RX 66[05]0": "gfx1032", "RX 6[45]00": "gfx1034",
    "6[68]0M": "gfx1035", "RX 5[67]00": "gfx1010", "RX 5500": "gfx1012",
    "Radeon VII": "gfx906", "RX Vega(?! [1-9]1?\\b)": "gfx900", "RX [45][789]0": "gfx803",
}  # fmt: skip
TITLES = {"cuda": "CUDA", "zluda": "ZLUDA", "rocm": "ROCm", "mps": "MPS", "cpu": "CPU"}


class Machine(NamedTuple):
    platform: str  # a key of TITLES
    devices: dict[str, str]  # maps a device such as "cuda:0" to its name; the CPU is last
    architecture: str | None = None  # of the first card, if that is AMD's and known
    targets: tuple[str, ...] = ()  # the architectures that ROCm's torch was built for


def architecture_of(card: str) -> str | None:
    """Return the architecture of a desktop Radeon with this name, or None if it is not known.

    >>> architecture_of("AMD Radeon RX 6800 XT [ZLUDA]"), architecture_of("AMD Radeon RX 6800M [ZLUDA]")
    ('gfx1030', None)
    """
    return next((found for name, found in _ARCHITECTURES.items() if re.search(rf"\b{name}\b", card)), None)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def versions(*packages: str) -> dict[str, str | None]:
    import torch

    found: dict[str, str | None] = {"python": platform.python_version(), "workbench": __version__}
    found |= {"torch": str(torch.__version__), "cuda": torch.version.cuda, "hip": torch.version.hip}
    providers = metadata.packages_distributions()  # Triton's builds for ROCm and Windows have other names
    return found | {name: metadata.version(providers[name][0]) if name in providers else None for name in packages}


def runtime_started() -> bool:
    """Return whether the GPU runtime has started, and so has read its variables. For ROCm, /dev/kfd is then open."""
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return True
    return any(os.path.realpath(link) == "/dev/kfd" for link in Path("/proc/self/fd").glob("*"))


def cpu_only() -> Machine:
    return Machine("cpu", {"cpu": processor()})


def inspect() -> Machine:
    """Ask torch what this machine is. That starts the GPU runtime in this process."""
    import torch

    cpu = cpu_only()
    if not torch.cuda.is_available():
        return Machine("mps", {"mps": "Apple GPU", **cpu.devices}) if torch.backends.mps.is_available() else cpu
    cards = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(max(torch.cuda.device_count(), 1))}
    devices = cards | cpu.devices
    if translated := [name for name in cards.values() if "ZLUDA" in name]:  # some launchers set torch.version.hip too
        return Machine("zluda", devices, architecture_of(translated[0]))
    if not torch.version.hip:
        return Machine("cuda", devices)
    architecture = architecture_of(cards["cuda:0"])
    with contextlib.suppress(AttributeError, RuntimeError, AssertionError):
        if found := re.match(r"gfx[0-9a-f]+", torch.cuda.get_device_properties(0).gcnArchName):
            architecture = found[0]  # on Windows, `gcnArchName` is sometimes the card's name instead
    return Machine("rocm", devices, architecture, tuple(torch.cuda.get_arch_list()))
