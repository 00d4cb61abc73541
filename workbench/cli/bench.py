"""The `workbench bench` command, which checks its options and hands a suite to the runner."""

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
    from ..bench import report, runner

    device = runtime.resolve_device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device cuda needs a GPU, and PyTorch sees none")
    if arguments.nvidia and not (arguments.benchmark in ("snake", "vocoder") and device.type == "cuda"):
        raise CommandError("--nvidia needs an NVIDIA GPU, and the snake or vocoder benchmark")
    name = arguments.benchmark
    suite = importlib.import_module(f"..bench.suites.{name}", __package__).SUITE
    try:
        runner.run(name, suite, device, path, quick=arguments.quick, sweep=arguments.sweep, nvidia=arguments.nvidia)
    except (report.WrongResult, runner.CannotCompare, torch.OutOfMemoryError, OSError) as error:
        raise CommandError(str(error).splitlines()[0]) from error
