"""Runs a script or a module in this process, as `python` would have."""

import os
import runpy
import sys
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader


def _run_file(path: str) -> None:
    """Not `runpy.run_path`, whose `__main__` is gone before the script's threads and exit handlers need it."""
    loader = SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=loader.path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))


def run(target: str, arguments: Sequence[str], *, module: bool) -> int:
    """The exit status, unless the script raises SystemExit, which passes through."""
    sys.argv = [target, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    try:
        runpy.run_module(target, run_name="__main__", alter_sys=True) if module else _run_file(target)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
