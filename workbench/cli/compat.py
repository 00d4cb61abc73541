"""`workbench doctor` and `workbench run`. Neither may import torch before the workarounds are applied."""

import argparse
import os
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

from . import CommandError


def _apply(arguments: argparse.Namespace) -> None:
    from ..compat import apply

    try:
        apply(arguments.profile, skip=[name for each in arguments.skip for name in each.split(",")])
    except (ValueError, RuntimeError) as error:
        raise CommandError(str(error)) from error


def doctor(arguments: argparse.Namespace) -> int:
    from ..compat import diagnose

    if arguments.profile:
        _apply(arguments)
    elif arguments.skip:
        raise CommandError("--skip needs --profile")
    try:
        report = diagnose(full=arguments.full, timeout=arguments.timeout)
    except ValueError as error:
        raise CommandError(str(error)) from error
    print(report.to_json() if arguments.json else report)
    return 0 if report.ok else 1


def run(arguments: argparse.Namespace) -> int:
    """Run a script or a module under the workarounds, and return the exit status. A SystemExit passes through."""
    line = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not line:
        raise CommandError("name a script: workbench run script.py ARGS")
    if not arguments.module and not os.path.isfile(line[0]):
        raise CommandError(f"there is no file {line[0]}")
    _apply(arguments)
    sys.argv, target = line, line[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    try:
        runpy.run_module(target, run_name="__main__", alter_sys=True) if arguments.module else _run_file(target)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _run_file(path: str) -> None:
    """Run a file as `__main__`.

    With `runpy.run_path`, the module would be torn down before its threads end and its exit handlers run.
    """
    loader = SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=loader.path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))
