"""`workbench bench`."""

import argparse
import datetime
import importlib
import os
from pathlib import Path

from . import CommandError


def bench(arguments: argparse.Namespace) -> None:
    path: Path = arguments.output or Path(f"bench-{arguments.benchmark}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"cannot write the report to {path}: --output must name a file in a writable folder")

    import torch

    from .. import runtime
    from ..bench import report
    from ..bench.suites import compat

    device = runtime.resolve_device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device cuda needs a GPU, and PyTorch sees none")
    if arguments.nvidia and not (arguments.benchmark in ("snake", "vocoder") and device.type == "cuda"):
        raise CommandError("--nvidia needs an NVIDIA GPU, and the snake or vocoder benchmark")
    module = importlib.import_module(f"..bench.suites.{arguments.benchmark}", __package__)
    table = getattr(module, "table", report.table)
    options = {"sweep": arguments.sweep, "quick": arguments.quick} | ({"nvidia": True} if arguments.nvidia else {})
    machine = report.machine(device)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    print(f"{machine['card'] or machine['processor']}, {machine['threads']} threads; {versions}", flush=True)
    head, cases = {"benchmark": arguments.benchmark, "date": datetime.date.today().isoformat(), "machine": machine}, []
    try:
        for case in module.suite(device, **options):
            cases.append(case)
            report.save({**head, "cases": cases}, path)  # so that a failure, or a kill, keeps what was measured
            print("\n" + (report.line if "work" in case else table)(case), flush=True)
    except (report.WrongResult, torch.OutOfMemoryError, compat.CannotCompare, OSError) as error:
        raise CommandError(str(error).splitlines()[0]) from error
    finally:
        if cases:
            print(f"\nWrote {len(cases)} cases to {path}")
