"""The benchmark of word timing: our median filter and DTW beside Whisper's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..kernel_benchmark import trial_of
from ..timing import measure

_CASES = {
    "cuda": [
        ("dtw", (1, 224, 1500)),
        ("dtw", (64, 224, 1500)),
        ("median_filter", (10, 224, 1500)),
        ("median_filter", (320, 224, 1500)),
    ],
    "cpu": [("dtw", (1, 224, 1500)), ("median_filter", (10, 224, 1500))],
    "quick": [("dtw", (2, 20, 90)), ("median_filter", (2, 20, 90))],
}


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[dict[str, Any]]:
    """The cases of `workbench bench timing`, one at a time."""
    for kernel, shape in _CASES["quick" if quick else device.type]:
        # Whisper's GPU version fills a matrix on the host, which is fastest on one thread.
        with _threads(1 if device.type == "cuda" else torch.get_num_threads()):
            trial = trial_of(kernel, shape, torch.float32, device)
            errors = {"workbench": trial.check(trial.run())}
            functions = {"Whisper": trial.peers()["Whisper"], "workbench": trial.run, "copy": trial.copy}
            timings = measure(functions, device, seconds=0.1 if quick else 1, launches=trial.LAUNCHES)
            case = {**trial.describe(), "timings": timings, "errors": errors, "left_out": {}}
            if sweep:
                case["sweep"] = list(trial.sweep())
        yield case
