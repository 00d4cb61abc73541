"""The `workbench` command."""

import argparse
import datetime
import functools
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Refusal(Exception):
    """The command cannot go on, for a reason that fits one line."""


def _lab(options: Sequence[str]) -> None:
    places = (Path(__file__).parent.parent / "notebooks", Path.cwd() / "notebooks")
    folder = next((place for place in places if place.is_dir()), None)
    if folder is None:
        raise Refusal("there is no notebooks folder here; run this in a clone of the project")
    from jupyterlab.labapp import LabApp

    # As arguments, these win over a configuration file that opens the server to all. A person's own arguments win
    # over them, under any of Jupyter's spellings.
    defaults = {
        ("--ip", "--ServerApp.ip"): "127.0.0.1",
        ("--ServerApp.root_dir", "--notebook-dir"): str(folder),
        ("--IdentityProvider.token", "--ServerApp.token"): os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24),
    }
    given = {option.split("=")[0] for option in options}
    arguments = [f"{names[0]}={value}" for names, value in defaults.items() if given.isdisjoint(names)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most GPU containers
        arguments.append("--allow-root")
    server = LabApp.initialize_server(argv=[*arguments, *options])
    server.identity_provider.token_generated = True  # or the address that it prints would hide the token
    server.start()


def _bench(arguments: argparse.Namespace) -> None:
    path: Path = arguments.output or Path(f"bench-{arguments.benchmark}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise Refusal(f"cannot write the report to {path}: --output must name a file in a writable folder")

    import torch

    from . import runtime
    from .bench import activations, decoding, files, report, training, trial, vocoders, warping, workarounds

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
        "compat": (workarounds.suite, report.line),
    }
    suite, table = suites[arguments.benchmark]
    machine = report.machine(device)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    print(f"{machine['card'] or machine['processor']}, {machine['threads']} threads; {versions}", flush=True)
    cases = []
    try:
        for case in suite(device, sweep=arguments.sweep, quick=arguments.quick):
            cases.append(case)
            print("\n" + table(case), flush=True)
    except (trial.WrongResult, torch.OutOfMemoryError, workarounds.CannotCompare) as error:
        raise Refusal(str(error).splitlines()[0]) from error
    finally:
        if cases:  # what was measured before a failure or Ctrl-C is kept
            today = datetime.date.today().isoformat()
            files.save({"benchmark": arguments.benchmark, "date": today, "machine": machine, "cases": cases}, path)
            print(f"\nWrote {len(cases)} cases to {path}")


def _apply(arguments: argparse.Namespace) -> None:
    from .compat import apply

    try:
        apply(arguments.profile, skip=[name for each in arguments.skip for name in each.split(",")])
    except (ValueError, RuntimeError) as error:
        raise Refusal(str(error)) from error


def _doctor(arguments: argparse.Namespace) -> int:
    from .compat import diagnose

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


def _run(arguments: argparse.Namespace) -> int:
    from .compat import script

    line = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not line:
        raise Refusal("name a script: workbench run script.py ARGS")
    if not arguments.module and not os.path.isfile(line[0]):
        raise Refusal(f"there is no file {line[0]}")
    _apply(arguments)
    return script.run(line[0], line[1:], module=arguments.module)


def _evaluate(arguments: argparse.Namespace) -> None:
    if not arguments.folder.is_dir():
        raise Refusal(f"{arguments.folder} is not a folder")

    from tqdm import tqdm

    from .alignment import METHODS, align, scoring
    from .alignment.attention import language_code
    from .models.loading import load_whisper

    if not (paths := scoring.label_files(arguments.folder)):
        raise Refusal(f"{arguments.folder} holds no .wrd or .TextGrid file")
    try:
        model = load_whisper(arguments.model, arguments.device)
        language = language_code(model, arguments.language)
    except (OSError, ValueError) as error:
        raise Refusal(str(error)) from error
    errors: dict[str, list[float]] = {method: [] for method in METHODS}
    failed = 0
    for path in tqdm(paths, unit="clip", leave=False, disable=None):
        try:  # both methods or neither, so that they are scored on the same words
            audio, labels, text = scoring.clip_of(path)
            found = [align(model, audio, text, language=language, method=method).words for method in METHODS]
            scored = [scoring.errors([(word.start, word.end) for word in words], labels) for words in found]
        except (OSError, ValueError) as error:
            tqdm.write(f"workbench: {path} is left out: {error}", sys.stderr)
            failed += 1
        else:
            for method, more in zip(METHODS, scored, strict=True):
                errors[method] += more
    if words := len(errors["whisper"]) // 2:
        print(f"Error at each word's start and end: {arguments.model}, {len(paths) - failed} clips, {words} words\n")
        print(scoring.table(errors))
    if failed or not words:
        raise Refusal(f"{failed} of {len(paths)} clips could not be scored" if failed else "the labels hold no words")


def _add_profile(command: argparse.ArgumentParser, default: str | None) -> None:
    profiles = ["auto", "zluda", "rocm", "mps"]
    command.add_argument("--profile", choices=profiles, default=default, help=f"default: {default or 'none'}")
    command.add_argument("--skip", action="append", default=[], metavar="NAMES", help="workarounds to leave out")


def _parser() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="workbench", description="Notebooks and fused kernels for audio models.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, does: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=does, description=does, allow_abbrev=False)

    command("lab", "open the notebooks in JupyterLab; other options, such as --port 8890, go to JupyterLab")

    doctor = command("doctor", "say what this machine is, and try what audio models need")
    doctor.add_argument("--json", action="store_true", help="for a bug report")
    doctor.add_argument("--full", action="store_true", help="also try torch.compile")
    doctor.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each probe (default: 60)")
    _add_profile(doctor, None)

    run = command("run", "apply the workarounds that this machine needs, then run a Python script")
    _add_profile(run, "auto")
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module's name")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its arguments")

    bench = command("bench", "check and time the kernels beside their peers")
    kinds = "snake: forward kernels; timing: median filter and DTW; decode: Whisper; compat: start-up, workarounds"
    bench.add_argument("benchmark", choices=["snake", "vocoder", "training", "timing", "decode", "compat"], help=kinds)
    bench.add_argument("--output", type=Path, metavar="FILE", help="the JSON report (default: a new file here)")
    bench.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    bench.add_argument("--sweep", action="store_true", help="also time every config")
    bench.add_argument("--nvidia", action="store_true", help="also build and time NVIDIA's CUDA kernel")
    bench.add_argument("--quick", action="store_true", help="small inputs, to see that it runs")

    evaluate = command("evaluate", "score both methods of word timing on labelled clips")
    evaluate.add_argument("folder", type=Path, help="audio files, each beside a .wrd or .TextGrid of the same name")
    evaluate.add_argument("--model", default="base", help="a size, a Hugging Face id or a path (default: base)")
    evaluate.add_argument("--language", help="default: detected for each clip")
    evaluate.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    parser, commands = _parser()
    arguments, others = parser.parse_known_args(argv)
    try:
        if arguments.command == "lab":
            _lab(others)
        elif others:
            commands[arguments.command].error(f"unrecognized arguments: {' '.join(others)}")
        elif arguments.command == "run":
            return _run(arguments)
        else:
            if hasattr(sys.stdout, "reconfigure"):
                sys.stdout.reconfigure(errors="replace")  # not every Windows code page has µ and ×
            if arguments.command == "doctor":
                return _doctor(arguments)
            (_bench if arguments.command == "bench" else _evaluate)(arguments)
    except Refusal as refusal:
        print(f"workbench: {refusal}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
