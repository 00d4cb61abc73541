"""Parses the arguments of the `workbench` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import __version__

FORMATS = ("json", "srt", "vtt", "TextGrid", "csv", "ass", "lrc", "sbv", "ctm", "txt", "clips")


class CommandError(Exception):
    """Reports a failed command. `main` prints the message without a traceback, and exits with status 1."""


def _formats(names: str) -> list[str]:
    """Parse the value of --format: names in any case, with commas between them."""
    known = {name.lower(): name for name in FORMATS}
    if unknown := [name for name in names.split(",") if name.strip(" .").lower() not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(FORMATS)}")
    return list(dict.fromkeys(known[name.strip(" .").lower()] for name in names.split(",")))


def _add_profile(command: argparse.ArgumentParser, default: str | None) -> None:
    profiles = ["auto", "zluda", "rocm", "mps"]
    command.add_argument("--profile", choices=profiles, default=default, help=f"default: {default or 'none'}")
    command.add_argument("--skip", action="append", default=[], metavar="NAMES", help="workarounds to leave out")


def _add_whisper(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", default="base", help="a size, a Hugging Face id or a path (default: base)")
    command.add_argument("--language", help="a code or a name (default: detected for each recording)")
    command.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")


def _parser() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="workbench", description="Notebooks and fused kernels for audio models.")
    parser.add_argument("--version", action="version", version=f"workbench {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, does: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=does, description=does, allow_abbrev=False)

    notebooks = command("lab", "open the notebooks in JupyterLab; other options, such as --port 8890, go to JupyterLab")
    notebooks.add_argument("--folder", type=Path, help="for your copies (default: ~/workbench-notebooks, or a clone's)")

    doctor = command("doctor", "identify the platform, and test the operations that audio models need")
    doctor.add_argument("--json", action="store_true", help="for a bug report")
    doctor.add_argument("--full", action="store_true", help="also try torch.compile")
    doctor.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each probe (default: 60)")
    _add_profile(doctor, None)

    run = command("run", "apply the workarounds that this machine needs, then run a Python script")
    _add_profile(run, "auto")
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module's name")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its arguments")

    bench = command("bench", "check and time the kernels against their baselines")
    kinds = "timing: median filter and DTW; decode: Whisper; transcribe: against faster-whisper; compat: workarounds"
    names = ["snake", "filters", "vocoder", "codecs", "runtimes", "stream", "training"]
    names += ["timing", "decode", "transcribe", "align", "compat"]
    bench.add_argument("benchmark", choices=names, help=kinds)
    bench.add_argument("--output", type=Path, metavar="FILE", help="the JSON report (default: a new file here)")
    bench.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    bench.add_argument("--sweep", action="store_true", help="also time every config")
    bench.add_argument("--nvidia", action="store_true", help="also build and time NVIDIA's CUDA kernel")
    bench.add_argument("--quick", action="store_true", help="small inputs, to see that it runs")

    evaluate = command("evaluate", "score both methods of word timing on labelled clips")
    evaluate.add_argument("folder", type=Path, help="audio files, each beside a .wrd or .TextGrid of the same name")
    _add_whisper(evaluate)

    align = command("align", "time the words of a recording, or of every recording in a folder tree")
    align.add_argument("path", type=Path, help="NAME.txt, .srt or the like is NAME's text; without one, Whisper's")
    align.add_argument("--text", type=Path, metavar="FILE", help="the transcript of a single recording")
    align.add_argument("--encoding", metavar="NAME", help="of transcripts that are not in Unicode (default: detected)")
    align.add_argument("--output", type=Path, metavar="FOLDER", help="for NAME.aligned.json (default: beside NAME)")
    kinds = f"any of {', '.join(FORMATS)}, with commas (default: json)"
    align.add_argument("--format", type=_formats, default="json", metavar="FORMATS", help=kinds)
    align.add_argument("--complete", action="store_true", help="each text is all that is said: place every word")
    align.add_argument("--rewrap", action="store_true", help="make new cues, and do not keep the transcript's own")
    align.add_argument("--min-seconds", type=float, default=1, metavar="S", help="the shortest clip (default: 1)")
    align.add_argument("--max-seconds", type=float, default=15, metavar="S", help="the longest clip (default: 15)")
    confidence = "how sure it must be that a clip's text is what is said; 0 skips the check (default: 0.5)"
    align.add_argument("--min-confidence", type=float, default=0.5, metavar="P", help=confidence)
    align.add_argument("--overwrite", action="store_true", help="replace earlier results, which are else skipped")
    align.add_argument("--ray", metavar="ADDRESS", help="work on the Ray cluster at HOST:PORT, or auto")
    beams = "for recordings with no transcript: 1 to 16 (default: 1, and 5 in a second try)"
    align.add_argument("--beam-size", type=int, choices=range(1, 17), default=1, metavar="N", help=beams)
    align.add_argument(
        "--prompt", metavar="TEXT", help="for recordings with no transcript: text that Whisper sees first"
    )
    _add_whisper(align)
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    from . import align, bench, compat

    parser, commands = _parser()
    arguments, others = parser.parse_known_args(argv)
    try:
        if arguments.command == "lab":
            from .lab import lab

            lab(arguments, others)
        elif others:
            commands[arguments.command].error(f"unrecognized arguments: {' '.join(others)}")
        elif arguments.command == "run":
            return compat.run(arguments)
        else:
            if hasattr(sys.stdout, "reconfigure"):
                sys.stdout.reconfigure(errors="replace")  # not every Windows code page has µ and ×
            if arguments.command == "doctor":
                return compat.doctor(arguments)
            functions = {"bench": bench.bench, "align": align.align, "evaluate": align.evaluate}
            functions[arguments.command](arguments)
    except CommandError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
