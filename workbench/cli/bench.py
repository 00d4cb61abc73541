"""`workbench bench`."""

import argparse
import datetime
import functools
import os
from pathlib import Path
from typing import Any

from .errors import Refusal


def bench(arguments: argparse.Namespace) -> None:
    path: Path = arguments.output or Path(f"bench-{arguments.benchmark}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise Refusal(f"cannot write the report to {path}: --output must name a file in a writable folder")

    import torch

    from .. import runtime
    from ..bench import kernel_benchmark as trial
    from ..bench import report
    from ..bench import report as files
    from ..bench.suites import align as aligning
    from ..bench.suites import compat as workarounds
    from ..bench.suites import decode as decoding
    from ..bench.suites import snake as activations
    from ..bench.suites import timing as warping
    from ..bench.suites import training
    from ..bench.suites import vocoder as vocoders

    device = torch.device(arguments.device or runtime.default_device())
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Refusal("--device cuda needs a GPU, and PyTorch sees none")
    if arguments.nvidia and not (arguments.benchmark in ("snake", "vocoder") and device.type == "cuda"):
        raise Refusal("--nvidia needs an NVIDIA GPU, and the snake or vocoder benchmark")
    suites: dict[str, tuple[Any, Any]] = {
        "snake": (functools.partial(activations.suite, nvidia=arguments.nvidia), report.table),
        "vocoder": (functools.partial(vocoders.suite, nvidia=arguments.nvidia), report.table),
        "training": (training.suite, report.table),
        "timing": (warping.suite, report.table),
        "decode": (decoding.suite, decoding.table),
        "align": (aligning.suite, aligning.table),
        "compat": (workarounds.suite, report.line),
    }
    suite, table = suites[arguments.benchmark]
    machine = report.machine(device)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    print(f"{machine['card'] or machine['processor']}, {machine['threads']} threads; {versions}", flush=True)
    head, cases = {"benchmark": arguments.benchmark, "date": datetime.date.today().isoformat(), "machine": machine}, []
    try:
        for case in suite(device, sweep=arguments.sweep, quick=arguments.quick):
            cases.append(case)
            files.save({**head, "cases": cases}, path)  # so that a failure, or a kill, keeps what was measured
            print("\n" + table(case), flush=True)
    except (trial.WrongResult, torch.OutOfMemoryError, workarounds.CannotCompare, OSError) as error:
        raise Refusal(str(error).splitlines()[0]) from error
    finally:
        if cases:
            print(f"\nWrote {len(cases)} cases to {path}")
