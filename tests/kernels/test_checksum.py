import pytest
import torch

from workbench.kernels.checksum import Checksum

pytestmark = pytest.mark.backends("numba", "triton")


def checksum_of(where, *tensors):
    return Checksum(tensors, torch.empty(0, device=where.device).device, where.backend)


def value(checksum):
    checksum.start()
    return checksum.result()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_it_notices_any_write(where, dtype):
    x = (torch.randn(200_003) > 0).to(where.device, dtype)
    x[:4] = torch.tensor([1, 0, 0, 1])
    checksum = checksum_of(where, x)
    sums = [value(checksum)]
    for edit in (x[-1:].logical_not_, x[:4].logical_not_, lambda: x.copy_(x.flip(0)), lambda: x.copy_(x.roll(4))):
        edit()
        sums.append(value(checksum))
    assert (len(set(map(tuple, sums))), value(checksum_of(where, x.clone()))) == (5, sums[-1])


def test_tensors_that_are_short_unaligned_elsewhere_or_moved(where):
    unaligned = torch.from_dlpack(torch.zeros(9, dtype=torch.half, device=where.device)[1:])
    tensors = [unaligned, torch.zeros(3), *(torch.zeros(size, device=where.device) for size in (1, 4, 5, 2**14))]
    checksum = checksum_of(where, *tensors, torch.zeros(0, device=where.device))
    sums = [value(checksum)]
    for tensor in tensors:
        tensor[-1] = 1
        sums.append(value(checksum))
    old = tensors[-1].data
    tensors[-1].data = old + 1
    sums.append(value(checksum))
    old.zero_()
    assert (len(set(map(tuple, sums))), value(checksum)) == (8, sums[-1])
