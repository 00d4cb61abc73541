"""Measures a device's roofline (its bandwidth and peak FLOP/s), and counts the FLOPs of a call to place it there."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from ..kernels._common import torch_internals
from ..kernels._common.torch_internals import tensors_in
from ..kernels.snake.op import flops_per_output, geometry_of_call
from .timing import Timing, measure, scaled

LARGER_THAN_CACHE = 256 << 20  # bytes
_REDUCTIONS = ("sum", "mean", "var", "std", "norm", "softmax", "max", "min", "pool", "cum", "prod")


class Flops(NamedTuple):
    """Holds a count of operations. A multiply-add counts as two, and any other operation on an element as one."""

    vector: float = 0
    matmul: float = 0  # what tensor cores can do
    matmul_type: torch.dtype = torch.float32

    @property
    def total(self) -> float:
        return self.vector + self.matmul

    def plus(self, other: "Flops") -> "Flops":
        larger = self if self.matmul >= other.matmul else other
        return Flops(self.vector + other.vector, self.matmul + other.matmul, larger.matmul_type)


@functools.cache
def _time_per_byte(device: torch.device) -> Timing:
    size = LARGER_THAN_CACHE * (4 if device.type == "cuda" else 1)
    if device.type == "cuda":  # a small card may be nearly full
        size = min(size, torch.cuda.mem_get_info(device)[0] // 4)
    source = torch.ones(size // 4, device=device, dtype=torch.float32)
    target = torch.empty_like(source)
    return scaled(measure({"": lambda: target.copy_(source)}, device, seconds=0.1, launches=False)[""], 1 / (2 * size))


def bandwidth_floor(size: float, device: torch.device) -> Timing:
    """Return the time to move `size` bytes at the bandwidth of a large copy (reads plus writes)."""
    return scaled(_time_per_byte(device), size)


@contextlib.contextmanager
def float32_precision(flags: Any, precision: str) -> Iterator[None]:
    """Set `flags`, such as `torch.backends.cuda.matmul`, to "tf32" or to "ieee" for the block."""
    name, value = (  # PyTorch refuses a mix of its older and its newer flag
        ("fp32_precision", precision) if hasattr(flags, "fp32_precision") else ("allow_tf32", precision == "tf32")
    )
    before = getattr(flags, name)
    setattr(flags, name, value)
    try:
        yield
    finally:
        setattr(flags, name, before)


@functools.cache
def _peak(device: torch.device, tensor_core_type: torch.dtype | None) -> float:
    """Return the FLOP/s of a large matmul on tensor cores in that dtype or, if it is None, in plain float32."""
    size, generator = 4096 if device.type == "cuda" else 1024, torch.Generator().manual_seed(0)
    square = torch.randn(size, size, generator=generator, device="cpu").to(device, tensor_core_type or torch.float32)
    precision = float32_precision(torch.backends.cuda.matmul, "tf32" if tensor_core_type else "ieee")
    with precision if device.type == "cuda" else contextlib.nullcontext(), torch.autocast(device.type, enabled=False):
        products = {"matmul": lambda: square @ square}
        if device.type == "cpu":  # on AMD's CPUs, MKL's matmul reaches a third of the rate of oneDNN's convolution
            image = square.view(1, 1, 4 * size, 256)[:, :, : size + 3].permute(0, 3, 1, 2)
            weight = torch_internals.onednn_pack(square.view(size, 256, 1, 4), 1, 1, image.shape)  # the same FLOPs
            products["convolution"] = lambda: torch_internals.onednn_conv(image, weight, 1, 1)
        timings = measure(products, device, seconds=0.1 if device.type == "cuda" else 0.3, launches=False)
    return 2 * size**3 / min(timing["q20"] for timing in timings.values())


def compute_floor(flops: Flops, device: torch.device) -> float:
    """Return the seconds that this work takes at the peak rate.

    A GPU's tensor cores run concurrently with its other units, so the longer of the two times counts.
    """
    if device.type != "cuda" or not flops.matmul:
        return flops.total / _peak(device, None)
    matmul_type = flops.matmul_type if flops.matmul_type.is_floating_point else torch.float16
    return max(flops.vector / _peak(device, None), flops.matmul / _peak(device, matmul_type))


def _operator_flops(operator: Any, args: Any, kwargs: Any, result: Any, formulas: dict[Any, Any]) -> Flops:
    name, tensors = operator.name().partition(".")[0], tensors_in((args, result))
    # PyTorch's counter has no formula for the CPU's attention, and in torch 2.7 refuses grouped queries.
    if "scaled_dot_product" in name and "backward" not in name:
        query, key, value = args[:3]
        return Flops(0, 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1]), query.dtype)
    if formula := formulas.get(operator.overloadpacket):
        count = formula(*args, **kwargs, out_val=result)
        if "convolution" in name and args[1].shape[1] == 1 and args[0].shape[1] == args[1].shape[0]:  # depthwise
            return Flops(count)
        return Flops(0, count, tensors[0].dtype)
    if "_rnn" in name:  # PyTorch has no formula for LSTMs and GRUs, where each step multiplies by every weight matrix
        weights = [
            tensor for tensor in tensors_in(args[1] if isinstance(args[1], list) else args[1:3]) if tensor.ndim == 2
        ]
        return Flops(0, 2 * args[0].shape[:-1].numel() * sum(map(Tensor.numel, weights)), args[0].dtype)
    if name == "workbench::snake":
        return Flops(args[0].numel() * flops_per_output(geometry_of_call(args)))
    if name.startswith("aten::_fft_"):
        largest = max(tensors, key=Tensor.numel)
        return Flops(2.5 * largest.numel() * math.log2(max(math.prod(largest.shape[axis] for axis in args[1]), 2)))
    computes = torch.Tag.pointwise in operator.tags or any(word in name for word in _REDUCTIONS)
    return Flops(max(map(Tensor.numel, tensors), default=0) * (computes and "clone" not in name))


@contextlib.contextmanager
def counting(record: Callable[[Any, Any, Any, Any, Flops], None]) -> Iterator[None]:
    """Call `record(operator, args, kwargs, result, flops)` for each operator that this thread runs in the block.

    Matmuls and convolutions are counted by PyTorch's FLOP counter, which leaves out most other operators.
    """
    from torch.utils.flop_counter import flop_registry

    class Counting(torch_internals.dispatch_mode_class()):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func.namespace == "aten" and (composite := torch_internals.composite_kernel(func)):
                with self:  # on tensors from inference mode, operators such as conv1d arrive undecomposed
                    return composite(*args, **kwargs)
            result = func(*args, **kwargs)
            record(func, args, kwargs, result, _operator_flops(func, args, kwargs, result, flop_registry))
            return result

    # On its fast path a transformer layer is one operator, with no formula. Any function mode turns that path off.
    with BaseTorchFunctionMode(), Counting():
        yield


def count_flops(function: Callable[[], object]) -> Flops:
    counts: list[Flops] = []
    with torch.no_grad(), torch_internals.without_compilation(), counting(lambda *seen: counts.append(seen[-1])):
        function()
    return functools.reduce(Flops.plus, counts, Flops())
