"""`workbench bench`."""

import argparse
import datetime
import functools
import os
from pathlib import Path
from typing import Any

from .errors import CommandError


def bench(arguments: argparse.Namespace) -> None:
    path: Path = arguments.output or Path(f"bench-{arguments.benchmark}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"cannot write the report to {path}: --output must name a file in a writable folder")

    import torch

    from .. import runtime
    from ..bench import report
    from ..bench.suites import align, compat, decode, snake, timing, training, vocoder

    device = runtime.resolve_device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device cuda needs a GPU, and PyTorch sees none")
    if arguments.nvidia and not (arguments.benchmark in ("snake", "vocoder") and device.type == "cuda"):
        raise CommandError("--nvidia needs an NVIDIA GPU, and the snake or vocoder benchmark")
    suites: dict[str, tuple[Any, Any]] = {
        "snake": (functools.partial(snake.suite, nvidia=arguments.nvidia), report.table),
        "vocoder": (functools.partial(vocoder.suite, nvidia=arguments.nvidia), report.table),
        "training": (training.suite, report.table),
        "timing": (timing.suite, report.table),
        "decode": (decode.suite, decode.table),
        "align": (align.suite, align.table),
        "compat": (compat.suite, report.line),
    }
    suite, table = suites[arguments.benchmark]
    machine = report.machine(device)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    print(f"{machine['card'] or machine['processor']}, {machine['threads']} threads; {versions}", flush=True)
    head, cases = {"benchmark": arguments.benchmark, "date": datetime.date.today().isoformat(), "machine": machine}, []
    try:
        for case in suite(device, sweep=arguments.sweep, quick=arguments.quick):
            cases.append(case)
            report.save({**head, "cases": cases}, path)  # so that a failure, or a kill, keeps what was measured
            print("\n" + table(case), flush=True)
    except (report.WrongResult, torch.OutOfMemoryError, compat.CannotCompare, OSError) as error:
        raise CommandError(str(error).splitlines()[0]) from error
    finally:
        if cases:
            print(f"\nWrote {len(cases)} cases to {path}")
