"""Aligns the recordings of a folder tree. The results on disk are the only record of what is done."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import whisper

from .. import runtime
from ..alignment import align, transcribe
from ..io import atomic, transcripts
from ..io.audio import SUFFIXES, as_samples, decode, open_local_file
from ..io.result import Alignment

_RESULT_TAG = ".aligned"  # in a result's name, so that talk.srt is never both a transcript and a result


class Options(NamedTuple):
    """Those of `transcribe`. Only the language matters for a recording that has a transcript."""

    language: str | None = None
    beam_size: int = 1
    prompt: str | None = None


class Job(NamedTuple):
    audio: Path
    transcript: Path | None
    targets: list[Path]


Outcome = tuple[Job, Alignment | str]  # or why it failed, in a line that names the file


def _files_by_stem(folder: Path) -> dict[str, list[Path]]:
    """Groups files by name without the extension. Hidden files, such as macOS's ._ files, are skipped."""
    named: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and not path.is_dir():
            named.setdefault(path.stem, []).append(path)
    tagged: dict[str, list[Path]] = {}  # talk.en.srt is talk.mp4's transcript, if it is the only candidate
    for stem, paths in named.items():
        if (found := re.fullmatch(r"(.+)\.[a-z]{2}(-\w+)?", stem)) and found[1] in named:
            tagged.setdefault(found[1], []).extend(path for path in paths if path.suffix.lower() in (".srt", ".vtt"))
    for stem, paths in tagged.items():
        if len(paths) == 1 and not any(path.suffix.lower() in transcripts.SUFFIXES for path in named[stem]):
            named[stem] += paths
    return named


def _job(audio: Path, siblings: Sequence[Path], folder: Path, formats: Sequence[str]) -> Job:
    by_suffix = {path.suffix.lower(): path for path in siblings if path != audio}
    transcript = next((by_suffix[suffix] for suffix in transcripts.SUFFIXES if suffix in by_suffix), None)
    stem = audio.name if by_suffix.keys() & set(SUFFIXES) else audio.stem  # talk.wav beside talk.mp3
    return Job(audio, transcript, [folder / f"{stem}{_RESULT_TAG}.{name}" for name in formats])


def find(path: Path, output: Path | None, formats: Sequence[str]) -> tuple[list[Job], list[str]]:
    """Returns a job for each recording, and errors for unreadable folders. `output` mirrors the tree under `path`."""
    if not path.is_dir():
        return [_job(path, _files_by_stem(path.parent).get(path.stem, []), output or path.parent, formats)], []
    jobs, failures = [], list[str]()
    for name, inner, _ in os.walk(path, onerror=lambda error: failures.append(str(error))):
        inner[:] = sorted(each for each in inner if not each.startswith("."))
        folder = (output or path) / Path(name).relative_to(path)
        for siblings in _files_by_stem(Path(name)).values():
            jobs += [_job(each, siblings, folder, formats) for each in siblings if each.suffix.lower() in SUFFIXES]
    return jobs, failures


def pending(jobs: Sequence[Job], overwrite: bool) -> tuple[list[Job], list[str]]:
    """The jobs that still lack results, and errors for those that would overwrite an input or another result."""
    inputs = {os.path.realpath(path) for job in jobs for path in (job.audio, job.transcript) if path}
    wanted = Counter(os.path.realpath(target) for job in jobs for target in job.targets)
    left, failures = [], []
    for job in jobs:
        places = {target: os.path.realpath(target) for target in job.targets}
        if clash := next((target for target, place in places.items() if place in inputs or wanted[place] > 1), None):
            failures.append(f"{job.audio}: its result would overwrite {clash}, which is an input or another's result")
        elif targets := [target for target in job.targets if overwrite or not os.path.lexists(target)]:
            left.append(job._replace(targets=targets))
    return left, failures


def describe_failure(audio: Path | str, error: BaseException) -> str:
    line = " ".join(str(error).split()) if isinstance(error, OSError | ValueError) else runtime.describe(error)
    return line if line.startswith(str(audio)) else f"{audio}: {line}"


def transcript_bytes(job: Job) -> tuple[str, bytes] | None:
    """The transcript's name and contents, if the job has one."""
    return (str(job.transcript), transcripts.read_bytes(job.transcript)) if job.transcript else None


def align_file(
    model: whisper.Whisper, name: str, file: BinaryIO, transcript: tuple[str, bytes] | None, options: Options,
    progress: bool,
) -> Alignment:  # fmt: skip
    """It opens no files, so it can run on a cluster worker that does not have them."""
    text = None
    if transcript and not (text := transcripts.parse(transcript[1], transcript[0])).strip():
        raise ValueError(f"its transcript {transcript[0]} is empty; delete that to have Whisper transcribe")
    samples = as_samples(decode(file, name), name)
    if text is None:
        return transcribe(model, samples, **options._asdict(), progress=progress)
    return align(model, samples, text, language=options.language, progress=progress)


def run_job(model: whisper.Whisper, job: Job, options: Options) -> Alignment | str:
    try:
        with open_local_file(job.audio) as file:
            return align_file(model, str(job.audio), file, transcript_bytes(job), options, progress=True)
    except Exception as error:  # one bad file must not stop the others
        return describe_failure(job.audio, error)


def save_results(outcomes: Iterable[Outcome], overwrite: bool) -> Iterator[Outcome]:
    """Write each result as it comes. Only this process writes, so a worker that dies leaves nothing."""
    for job, outcome in outcomes:
        try:
            if isinstance(outcome, Alignment):
                for target in job.targets:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    if overwrite or not os.path.lexists(target):
                        outcome.save(target)
        except (OSError, ValueError) as error:
            outcome = describe_failure(job.audio, error)
        yield job, outcome


def summary(job: Job, alignment: Alignment) -> str:
    lost = sum(not word.placed for word in alignment.words)
    source = f"of {job.transcript.name}, {lost} not placed" if job.transcript else "transcribed"
    return f"{job.audio}: {len(alignment.words)} words {source} -> {', '.join(map(str, job.targets))}"


def remove_partial_files(jobs: Sequence[Job]) -> None:
    """Delete what a killed run left behind."""
    for folder in {target.parent for job in jobs for target in job.targets}:
        for partial in folder.glob(f".workbench-*{atomic.SUFFIX}"):
            shutil.rmtree(partial, ignore_errors=True)
