"""`workbench doctor` and `workbench run`. Neither may import torch before the workarounds are applied."""

import argparse
import os

from .errors import Refusal


def _apply(arguments: argparse.Namespace) -> None:
    from ..compat import apply

    try:
        apply(arguments.profile, skip=[name for each in arguments.skip for name in each.split(",")])
    except (ValueError, RuntimeError) as error:
        raise Refusal(str(error)) from error


def doctor(arguments: argparse.Namespace) -> int:
    from ..compat import diagnose

    if arguments.profile:
        _apply(arguments)
    elif arguments.skip:
        raise Refusal("--skip needs --profile")
    try:
        report = diagnose(full=arguments.full, timeout=arguments.timeout)
    except ValueError as error:
        raise Refusal(str(error)) from error
    print(report.to_json() if arguments.json else report)
    return 0 if report.ok else 1


def run(arguments: argparse.Namespace) -> int:
    from . import script

    line = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not line:
        raise Refusal("name a script: workbench run script.py ARGS")
    if not arguments.module and not os.path.isfile(line[0]):
        raise Refusal(f"there is no file {line[0]}")
    _apply(arguments)
    return script.run(line[0], line[1:], module=arguments.module)
