"""We find the same waits for the GPU as PyTorch's own sync debug mode does."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.conftest import GPU
from workbench.graph.syncs import watching_syncs

pytestmark = pytest.mark.skipif(not GPU, reason="needs a GPU")


def assign(x, index, value):
    x.clone()[index] = value


OPERATIONS = {
    "arithmetic": lambda x: (x @ x).softmax(-1).cumsum(0) * torch.tensor(2.0),
    "a cast": lambda x: x.to(x.device, torch.float16).float(),
    "item": lambda x: x.sum().item(),
    "a branch": lambda x: bool(x.isfinite().all()),
    "equal": lambda x: torch.equal(x, x.T),
    "tolist": lambda x: x.tolist(),
    "a download": lambda x: x.cpu(),
    "an upload": lambda x: torch.ones(3).to(x),
    "a new tensor": lambda x: torch.tensor([1, 2], device=x.device),
    "a copy": lambda x: x.clone().copy_(torch.ones(8, 8)),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0, x, 0),
    "where alone": lambda x: torch.where(x > 0),
    "a mask": lambda x: x[x > 0],
    "indices": lambda x: x[x.argmax(0)],
    "a list of indices": lambda x: x[[0, 2]],
    "a masked number": lambda x: assign(x, x > 0, 0),
    "masked values": lambda x: assign(x, x[:, 0] > 0, x[0]),
    "a number in a slice": lambda x: assign(x, slice(2), 1),
    "a number at indices": lambda x: assign(x, x.argmax(0), 1),
    "repeat by a number": lambda x: x.repeat_interleave(3, 0),
    "repeat by a tensor": lambda x: x.repeat_interleave(x.argmax(0), 0),
    "unique": lambda x: x.unique(),
    "one_hot": lambda x: F.one_hot(x.argmax(0), 8),
    "stft": lambda x: torch.stft(x.flatten(), 16, window=x[:2].flatten(), return_complex=True),
    "istft": lambda x: torch.istft(torch.fft.rfft(x).T, 8, window=torch.ones_like(x[0])),
    "cdist": lambda x: torch.cdist(x, x),
    "interpolate": lambda x: F.interpolate(x[None], scale_factor=2, mode="linear"),
    "inverse": lambda x: torch.linalg.inv(x),
    "svd": lambda x: torch.linalg.svdvals(x),
    "eigh": lambda x: torch.linalg.eigvalsh(x),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name):
    x, found = torch.randn(8, 8, device="cuda"), []
    with watching_syncs(found.append):
        OPERATIONS[name](x)
    with warnings.catch_warnings(record=True, action="always") as said:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            OPERATIONS[name](x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert bool(found) == any("called a synchronizing" in str(each.message) for each in said)
