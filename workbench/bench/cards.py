"""The cards that kernels can be compiled for, and how much of a card's resources a compiled kernel uses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..kernels._common import cdiv


class Card(NamedTuple):
    """Holds a card's datasheet figures, which give the roofline when there is no card to measure."""

    architecture: str
    bandwidth: float  # bytes per second
    flops: float  # per second, in float32 and without tensor cores


CARDS = {
    "H100": Card("sm_90", 3.35e12, 67e12),  # SXM
    "A100": Card("sm_80", 2.04e12, 19.5e12),  # SXM, 80 GB
    "RTX 5090": Card("sm_120", 1.79e12, 104.8e12),
    "RTX 4090": Card("sm_89", 1.01e12, 82.6e12),
    "RTX 3090": Card("sm_86", 0.936e12, 35.6e12),
    "T4": Card("sm_75", 0.32e12, 8.1e12),
    "MI300": Card("gfx942", 5.3e12, 163.4e12),  # MI300X
    "RX 6800": Card("gfx1030", 0.512e12, 16.2e12),
    "RX 7900": Card("gfx1100", 0.96e12, 61.4e12),  # XTX
    "RX 9070": Card("gfx1201", 0.64e12, 36.1e12),
}
# The limits of one multiprocessor: warps, programs, and KiB of shared memory
_NVIDIA = {
    "sm_75": (32, 16, 64),
    "sm_80": (64, 32, 164),
    "sm_86": (48, 16, 100),
    "sm_89": (48, 24, 100),
    "sm_90": (64, 32, 228),
    "sm_100": (64, 32, 228),
    "sm_120": (48, 24, 100),
}
# The limits of four SIMDs (a compute unit of CDNA, or a workgroup processor of RDNA): waves, and KiB of shared memory
_AMD = {"gfx90a": (32, 64), "gfx942": (32, 64), "gfx103": (64, 128), "gfx11": (64, 128), "gfx12": (64, 128)}


def find_card(name: str) -> str:
    """Return the key in CARDS for a name or an architecture, however it is spaced or capitalised.

    >>> find_card("rtx4090"), find_card("gfx942")
    ('RTX 4090', 'MI300')
    """
    typed = re.sub(r"[\W_]", "", str(name)).lower()
    for key, card in CARDS.items():
        if typed in (key.replace(" ", "").lower(), card.architecture.replace("_", "")):
            return key
    raise ValueError(f"card must be one of {list(CARDS)}, got {name!r}")


def _round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


def nvidia_occupancy(architecture: str, warps: int, registers: int, shared_bytes: int) -> tuple[float, str]:
    """Return the share of a multiprocessor's warps that can be resident, and the resource that limits it.

    >>> nvidia_occupancy("sm_90", 4, 128, 0)
    (0.25, 'registers')
    """
    max_warps, max_programs, shared_kib = _NVIDIA[architecture]
    reserved, granularity = (0, 256) if architecture == "sm_75" else (1024, 128)
    programs = {
        "warps": max_warps // warps,
        "the number of programs": max_programs,
        # Each of four schedulers has 16384 registers, which it allots to a warp in units of 256.
        "registers": 4 * (16384 // _round_up(32 * max(registers, 1), 256)) // warps,
        "shared memory": 1024 * shared_kib // max(_round_up(shared_bytes + reserved, granularity), 1),
    }
    limit = min(programs, key=programs.__getitem__)
    return programs[limit] * warps / max_warps, limit


def _amd_occupancy(limits: tuple[int, int], assembly: str, warps: int, shared_bytes: int) -> tuple[float, str]:
    """Return the occupancy on an AMD card, and the resource that limits it.

    LLVM reports the waves per SIMD that the registers allow. It does not know Triton's shared memory, so we add that.
    """
    max_waves, shared_kib = limits
    programs = {
        "warps": max_waves // warps,
        "registers": 4 * int(re.findall(r"; Occupancy: (\d+)", assembly)[0]) // warps,
        "shared memory": 0 if shared_bytes > 65536 else 1024 * shared_kib // max(shared_bytes, 1),
    }
    limit = min(programs, key=programs.__getitem__)
    return programs[limit] * warps / max_waves, limit


@dataclass(frozen=True, repr=False)
class TritonKernel:
    """Describes a kernel compiled for one card. Registers and spills are per thread, and shared memory per program."""

    name: str
    card: str
    programs: int
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    occupancy: float | None  # None for an architecture that we have no table for
    limited_by: str
    nbytes: int  # the total size of its tensor arguments
    asm: Mapping[str, Any] = field(compare=False)  # every stage of the compiler, by Triton's names
    seconds: float | None = None  # for one launch on a GPU

    @property
    def uses_tf32(self) -> bool:
        return ".tf32" in self.asm.get("ptx", "")

    @property
    def assembly(self) -> str:
        """Return the PTX or AMDGCN, without the debugging directives."""
        text = self.asm["amdgcn" if "amdgcn" in self.asm else "ptx"]
        code = re.split(r"\n\s*\.(?:section\s+\.debug|section\s+\.rodata)", text)[0]
        skipped = r"\s*(\.(loc|file|cfi_\w+)\b.*|(\$L__|\.L)tmp\d+:|(//|;).*)?"
        return "\n".join(line.rstrip() for line in code.splitlines() if not re.fullmatch(skipped, line))

    def __repr__(self) -> str:
        text = f"{self.name} on the {self.card}: {self.registers} registers per thread, {self.spilled_bytes} bytes "
        text += f"spilled, {self.shared_bytes} bytes of shared memory"
        if self.occupancy is None:
            return f"{text}."
        limit = f", limited by {self.limited_by}" if self.occupancy < 1 else ""
        return f"{text}, occupancy {self.occupancy:.0%}{limit}."


def inspect_kernel(compiled: Any, card: str, programs: int, nbytes: int) -> TritonKernel:
    """Return the resources and occupancy of a kernel that Triton has compiled. It need not have been loaded."""
    from ..kernels._common.triton_internals import architecture_of, resources

    architecture, (registers, spilled) = architecture_of(compiled), resources(compiled)
    warps, shared = compiled.metadata.num_warps, compiled.metadata.shared
    if "ptx" in compiled.asm:  # arrays on the stack, such as the one in libdevice's sine, are not spills
        arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", compiled.asm["ptx"])))
        spilled = max(spilled - _round_up(arrays, 8), 0)
    occupancy: tuple[float | None, str] = (None, "")
    if architecture in _NVIDIA:
        occupancy = nvidia_occupancy(architecture, warps, registers, shared)
    elif limits := next((limits for prefix, limits in _AMD.items() if architecture.startswith(prefix)), None):
        occupancy = _amd_occupancy(limits, compiled.asm["amdgcn"], warps, shared)
    if warps * compiled.metadata.target.warp_size > 1024:
        occupancy = (0, "threads")
    sizes = (programs, warps, registers, spilled, shared)
    return TritonKernel(compiled.metadata.name, card, *sizes, *occupancy, nbytes, compiled.asm)
