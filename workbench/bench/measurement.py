"""The result of timing a kernel, and the sentence that says what limits it."""

from dataclasses import dataclass, field

from .cards import TritonKernel
from .check.result import Check
from .display import Displayed
from .report import duration
from .timing import Timing

BOTH_PASSES = "The gradients were checked, and every figure is for the forward and the backward pass together."
_NEAR_THE_FLOOR = 1.35
_LAUNCH_SECONDS = 1e-5  # a kernel this short is mostly its launch, on any GPU and in Python on a CPU


@dataclass(repr=False)
class InputTiming:
    """Holds the times of one config on one input. An interpreted kernel has no timings, and a datasheet roofline."""

    machine: str
    flops: float
    nbytes: float
    bandwidth: float  # bytes per second
    peak: float  # FLOP/s
    kernels: list[TritonKernel]
    timings: dict[str, Timing] = field(default_factory=dict)  # the baselines, then "kernel", then "floor"
    multiprocessors: int = 0

    @property
    def seconds(self) -> float | None:
        return self.timings["kernel"]["median"] if self.timings else None

    @property
    def limit(self) -> str:
        """Return a sentence that says what limits the kernel: memory, arithmetic, launch latency or something else."""
        memory, compute = self.nbytes / self.bandwidth, self.flops / self.peak
        if not self.seconds:
            intensity, ridge = self.flops / max(self.nbytes, 1), self.peak / self.bandwidth
            text = (
                f"At {intensity:.2g} FLOPs per byte, against the {self.machine}'s ridge of {ridge:.0f}, it is at best "
            )
            cause = self._cause()
            return (
                text + ("memory-bound" if memory >= compute else "compute-bound") + f", but {cause}" * bool(cause) + "."
            )
        shares = f"{memory / self.seconds:.0%} of a copy's bandwidth"
        if self.seconds < _LAUNCH_SECONDS:
            return "It is bound by launch latency: this input is too small to tell configs apart."
        if self.seconds < _NEAR_THE_FLOOR * max(memory, compute):
            if memory >= compute:
                return f"It is memory-bound, at {shares}: only moving fewer bytes would make it much faster."
            return f"It is compute-bound, at {compute / self.seconds:.0%} of a matmul's FLOP/s."
        shares += f" and {compute / self.seconds:.0%} of a matmul's FLOP/s" * bool(self.flops)
        cause = self._cause() or "the time goes to instructions or memory traffic beyond those counted, or to waiting"
        return f"It reaches {shares}, so it is at neither roof: {cause}."

    def _cause(self) -> str:
        """Return the likeliest reason for the gap to the floor, judging by the compiled kernels, or ""."""
        if not self.kernels:
            return ""
        kernel = max(self.kernels, key=lambda each: each.seconds or 0)
        launched, traffic = sum(each.seconds or 0 for each in self.kernels), sum(each.nbytes for each in self.kernels)
        if self.seconds and all(each.seconds for each in self.kernels) and launched < self.seconds / 2:
            return f"its Triton kernels take only {duration(launched)}, and the rest is other work or the host's"
        if kernel.spilled_bytes:
            return f"{kernel.name} spills {kernel.spilled_bytes} bytes of registers per thread"
        if kernel.programs < self.multiprocessors:
            return f"{kernel.name} has only {kernel.programs} programs for {self.multiprocessors} multiprocessors"
        if len(self.kernels) > 1 and traffic > 1.5 * self.nbytes:
            return f"its {len(self.kernels)} kernels move {traffic / self.nbytes:.1f} times the bytes that one would"
        if kernel.occupancy is not None and kernel.occupancy <= 0.25:
            return f"{kernel.name} has an occupancy of {kernel.occupancy:.0%}, limited by {kernel.limited_by}"
        return ""

    def __repr__(self) -> str:
        if not self.seconds:
            return "Not timed: it ran in the interpreter, whose time says nothing about a GPU's."
        others = {name: timing["median"] for name, timing in self.timings.items() if name not in ("kernel", "floor")}
        ratios = [f"{time / self.seconds:.2f} times as fast as {name}" for name, time in others.items()]
        ratios.append(f"{self.seconds / self.timings['floor']['median']:.2f} × the floor")
        return f"{duration(self.seconds)} on {self.machine}: {', '.join(ratios)}."

    def kernel_lines(self) -> list[str]:
        return [
            repr(kernel) + (f" It takes {duration(t)}, at {kernel.nbytes / t / 1e9:.0f} GB/s." if t else "")
            for kernel in self.kernels
            for t in [kernel.seconds]
        ]


@dataclass(repr=False)
class Measurement(Displayed):
    """Holds one config's check, and its times on each input. After a failed check, `inputs` is empty."""

    check: Check
    inputs: dict[str, InputTiming]
    gradients: bool = False

    @property
    def ok(self) -> bool:
        return self.check.ok

    def __bool__(self) -> bool:
        return self.ok

    @property
    def largest(self) -> InputTiming | None:
        return max(self.inputs.values(), key=lambda each: each.nbytes, default=None)

    @property
    def seconds(self) -> float | None:
        """Return the sum of the inputs' medians, or None if it was not timed."""
        return sum(each.seconds or 0 for each in self.inputs.values()) or None

    @property
    def timings(self) -> dict[str, Timing]:
        return self.largest.timings if self.largest else {}

    @property
    def kernels(self) -> list[TritonKernel]:
        return self.largest.kernels if self.largest else self.check.kernels

    @property
    def limit(self) -> str:
        return self.largest.limit if self.largest else ""

    def lines(self) -> list[str]:
        if not self.largest:
            return [*self.check.lines(), "A wrong result is not timed."]
        named = len(self.inputs) > 1 and self.seconds
        speeds = [f"{label}: {each}" for label, each in self.inputs.items()] if named else [repr(self.largest)]
        of = next(f"{label}: " for label, each in self.inputs.items() if each is self.largest) * (len(self.inputs) > 1)
        return [
            *self.check.verdict(),
            *[BOTH_PASSES] * self.gradients,
            *speeds,
            *(of + line for line in (*self.largest.kernel_lines(), self.limit)),
        ]
