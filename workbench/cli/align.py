"""Runs `workbench align` and `workbench evaluate`."""

import argparse
import contextlib
import math
import sys
from collections.abc import Sequence
from typing import Any

from . import FORMATS, CommandError


def _load_model(arguments: argparse.Namespace, device: str | None) -> tuple[Any, str | None]:
    """Return the model that the arguments name, and the code of their language, if they give one."""
    from ..alignment.core.cross_attention import language_code
    from ..models.whisper.loading import load_whisper

    try:
        model = load_whisper(arguments.model, device)
        return model, language_code(model, arguments.language)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error


def _run_jobs(arguments: argparse.Namespace, jobs: Sequence[Any], options: Any) -> list[str]:
    """Align and save each job, here or on a Ray cluster, and return a message for each one that failed."""
    from tqdm import tqdm

    from . import folder_jobs, ray_cluster

    failures = []
    with ray_cluster.connected(arguments.ray) if arguments.ray else contextlib.nullcontext():
        model, _ = _load_model(arguments, "cpu" if arguments.ray else arguments.device)
        if arguments.ray:
            outcomes = ray_cluster.outcomes(model, jobs, options, arguments.device)
        else:
            outcomes = ((job, folder_jobs.run_job(model, job, options)) for job in jobs)
        saved = folder_jobs.save_results(outcomes, options)
        for job, outcome in tqdm(saved, total=len(jobs), unit="file", leave=False, disable=len(jobs) < 2 or None):
            if isinstance(outcome, str):
                failures.append(outcome)
            else:
                tqdm.write(folder_jobs.summary(job, outcome.alignment))
                sys.stdout.flush()
    return failures


def _check(arguments: argparse.Namespace) -> None:
    """Raise a CommandError if the arguments of `workbench align` contradict each other, or name no file."""
    path, output = arguments.path, arguments.output
    if not path.exists() or (arguments.text and not arguments.text.is_file()):
        raise CommandError(f"there is no file {arguments.text if path.exists() else f'or folder {path}'}")
    if arguments.text and path.is_dir():
        raise CommandError("--text goes with one recording; in a folder, each takes the transcript of its own name")
    if arguments.text and (arguments.beam_size > 1 or arguments.prompt):
        raise CommandError("--beam-size and --prompt are for transcribing, and --text gives the words already")
    if output and not output.is_dir() and (output.exists() or output.suffix[1:].lower() in map(str.lower, FORMATS)):
        raise CommandError(f"--output names a folder, not the file {output}; --format chooses the kind of result")
    if "clips" in arguments.format and not output:
        raise CommandError("--format clips needs --output, the folder for the data set")
    if not 0 <= arguments.min_seconds < arguments.max_seconds < math.inf:
        raise CommandError("--min-seconds must be from 0 up, and less than --max-seconds")
    if not 0 <= arguments.min_confidence <= 1:
        raise CommandError("--min-confidence must be from 0 to 1")

    from ..io.transcripts import check_encoding  # last, as it imports PyTorch

    check_encoding(arguments.encoding)


def align(arguments: argparse.Namespace) -> None:
    """Find the recordings under the path, and align those whose results are missing or stale."""
    try:
        _check(arguments)
    except (OSError, ValueError) as error:  # a folder that cannot be entered, or an unknown encoding
        raise CommandError(str(error)) from error

    from whisper.tokenizer import TO_LANGUAGE_CODE

    from ..io import atomic
    from . import data_set, discovery, folder_jobs

    path, output, makes_clips = arguments.path, arguments.output, "clips" in arguments.format
    if makes_clips and (foreign := data_set.foreign_file(output)):
        raise CommandError(f"{foreign} is not as workbench wrote it, and would be replaced; move it away first")
    try:
        if makes_clips:
            data_set.rename_folders(output)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    language = arguments.language and TO_LANGUAGE_CODE.get(arguments.language.lower(), arguments.language.lower())
    given = vars(arguments) | {"language": language}
    options = folder_jobs.Options(*(given[name] for name in folder_jobs.Options._fields))
    jobs, failures = discovery.find(path, output, arguments.format, language)
    if not jobs and not failures:
        raise CommandError(f"{path} holds no recording")
    jobs = [job._replace(transcript=arguments.text or job.transcript) for job in jobs]
    for folder in {target.parent for job in jobs for target in job.targets}:
        atomic.recover(folder)
    left, clashes, notes = folder_jobs.pending(jobs, options, arguments.overwrite)
    print(*(f"{note}\n" for note in notes), sep="", end="")
    try:
        failed = _run_jobs(arguments, left, options) if left else []
    except ConnectionError as error:
        raise CommandError(str(error)) from error
    except KeyboardInterrupt:
        print("workbench: interrupted; what is listed above is saved, and a second run does the rest", file=sys.stderr)
        raise
    failures, skipped = failures + clashes + failed, len(jobs) - len(left) - len(clashes)
    before = f", {skipped} done before (--overwrite does them again)" if skipped else ""
    if makes_clips and len(clashes) + len(failed) < len(jobs):
        try:
            print(data_set.write_manifest(output))
        except (OSError, ValueError) as error:
            failures.append(str(error))
    print(f"{len(left) - len(failed)} aligned, {len(failures)} failed{before}", flush=True)
    if failures:
        raise CommandError("\nworkbench: ".join(failures))


def evaluate(arguments: argparse.Namespace) -> None:
    """Print the error of both methods on the labelled clips in a folder."""
    if not arguments.folder.is_dir():
        raise CommandError(f"{arguments.folder} is not a folder")

    from tqdm import tqdm

    from ..alignment import METHODS, evaluation
    from ..alignment import align as aligned

    if not (paths := evaluation.label_files(arguments.folder)):
        raise CommandError(f"{arguments.folder} holds no .wrd or .TextGrid file")
    model, language = _load_model(arguments, arguments.device)
    errors: dict[str, list[float]] = {method: [] for method in METHODS}
    failed = 0
    for path in tqdm(paths, unit="clip", leave=False, disable=None):
        try:  # both methods or neither, so that they are scored on the same words
            audio, labels, text = evaluation.clip_of(path)
            found = [aligned(model, audio, text, language=language, method=method).words for method in METHODS]
            scored = [evaluation.errors([(word.start, word.end) for word in words], labels) for words in found]
        except (OSError, ValueError) as error:
            tqdm.write(f"workbench: {path} is left out: {error}", sys.stderr)
            failed += 1
        else:
            for method, more in zip(METHODS, scored, strict=True):
                errors[method] += more
    if words := len(errors["whisper"]) // 2:
        print(f"Error at each word's start and end: {arguments.model}, {len(paths) - failed} clips, {words} words\n")
        print(evaluation.table(errors))
    if failed or not words:
        raise CommandError(
            f"{failed} of {len(paths)} clips could not be scored" if failed else "the labels hold no words"
        )
