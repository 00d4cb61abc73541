"""Aligns the recordings of a folder tree. The results on disk are the only record of what is done."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import whisper
from torch import Tensor

from .. import runtime
from ..alignment import align, clip_check, transcribe
from ..io import atomic, clips, transcripts
from ..io.audio import as_samples, decode, open_local_file
from ..io.result import Alignment
from ..io.subtitles.syntax import SYNTAXES
from ..io.transcripts import Transcript
from . import data_set, provenance
from .discovery import RESULT_TAG, Job
from .provenance import State

_MIN_MATCH = 0.2  # the share of the text, or of the speech, that must match for a transcript to be accepted
_MATCHED = 0.2  # a word with at least this confidence counts as a match


class Options(NamedTuple):
    """Holds the command's options: all that a result depends on, besides its recording and its transcript."""

    model: str
    language: str | None
    beam_size: int
    prompt: str | None
    complete: bool
    encoding: str | None
    rewrap: bool
    min_seconds: float
    max_seconds: float
    min_confidence: float

    def affecting(self, job: Job, target: Path) -> dict[str, Any]:
        """Return the options that affect the result file `target`."""
        found: dict[str, Any] = {"model": self.model, "language": self.language}
        found |= {"complete": self.complete} if job.transcript else {"beam_size": self.beam_size, "prompt": self.prompt}
        found |= {"encoding": self.encoding} if job.transcript and self.encoding else {}
        found |= {"rewrap": self.rewrap} if target.suffix[1:] in SYNTAXES else {}
        of_clips = {"seconds": [self.min_seconds, self.max_seconds], "min_confidence": self.min_confidence}
        return found | (of_clips if target.name.endswith(data_set.SUFFIX) else {})


class Aligned(NamedTuple):
    alignment: Alignment
    clips: list[clips.Clip]  # if they were asked for


Outcome = tuple[Job, Aligned | str]  # a str says why the job failed, and names the file


def _why_unwritable(folder: Path) -> str:
    """Return why no file can be written in `folder`, or "" if one can.

    It tries to write one, because permissions say nothing of a read-only disk or a network share.
    """
    try:
        with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if os.path.lexists(each))):
            return ""
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})"


def _targets_to_make(job: Job, options: Options, notes: list[str]) -> list[Path]:
    """Return the job's results that are missing or stale, and append to `notes` messages about existing results."""
    targets = []
    for target in job.targets:
        state = provenance.state(job, target, options.affecting(job, target)) if target.exists() else None
        if state in (State.EDITED, State.OTHER_RECORDING):
            raise ValueError(f"{target} {state.value}; --overwrite replaces it, and --output chooses another folder")
        if state in (State.STALE, State.OTHER_OPTIONS, State.FROM_TRANSCRIPT):
            notes.append(f"{target} {state.value}, and is {'made again' if state is State.STALE else 'kept'}")
        targets += [target] * (state in (None, State.STALE))
    return targets


def pending(jobs: Sequence[Job], options: Options, overwrite: bool) -> tuple[list[Job], list[str], list[str]]:
    """Return the jobs that have results to make, errors for those that cannot be saved, and notes on old results."""
    inputs = {os.path.realpath(path) for job in jobs for path in (job.audio, job.transcript) if path}
    wanted = Counter(os.path.realpath(target) for job in jobs for target in job.targets)
    left, failures, notes, unwritable = [], [], list[str](), dict[Path, str]()
    for job in jobs:
        try:
            for target in job.targets:
                if (place := os.path.realpath(target)) in inputs or wanted[place] > 1:
                    raise ValueError(f"its result would overwrite {target}, which is an input or another's result")
            if targets := job.targets if overwrite else _targets_to_make(job, options, notes):
                if (folder := targets[0].parent) not in unwritable:
                    unwritable[folder] = _why_unwritable(folder)
                if unwritable[folder]:
                    raise ValueError(unwritable[folder])
                left.append(job._replace(targets=targets))
        except (OSError, ValueError) as error:
            failures.append(describe_failure(job.audio, error))
    return left, failures, notes


def describe_failure(audio: Path | str, error: BaseException) -> str:
    """Return the error as one line that begins with the recording's name."""
    if isinstance(error, MemoryError) and not str(error):  # raised before decoding, so the length is not known
        return f"{audio}: there is not enough memory to read it; cut it into parts, or close other programs"
    line = (
        " ".join(str(error).split())
        if isinstance(error, OSError | ValueError | MemoryError)
        else runtime.describe(error)
    )
    return line if line.startswith(str(audio)) else f"{audio}: {line}"


def transcript_bytes(job: Job) -> tuple[str, bytes] | None:
    """Return the transcript's name and contents, or None if the job has no transcript."""
    return (str(job.transcript), transcripts.read_bytes(job.transcript)) if job.transcript else None


def _matches(alignment: Alignment) -> bool:
    """Return whether enough of the text, or enough of the speech, was matched.

    Either suffices, as the transcript may be a whole book for one chapter's audio, or one sentence of an hour's audio.
    """
    placed = [word for word in alignment.words if word.placed]
    found = [word for word in placed if word.confidence >= _MATCHED]
    seconds, speech = (sum(word.end - word.start for word in part) for part in (found, placed))
    speech += sum(end - start for _, start, end in alignment.untranscribed)
    return bool(found) and max(len(found) / len(alignment.words), seconds / max(speech, 1e-9)) >= _MIN_MATCH


def _align(
    model: whisper.Whisper, samples: Tensor, text: tuple[str, Transcript] | None, options: Options, progress: bool
) -> Alignment:
    language, beam_size, prompt, complete = options.language, options.beam_size, options.prompt, options.complete
    if not text:
        return transcribe(model, samples, language=language, beam_size=beam_size, prompt=prompt, progress=progress)
    found = align(model, samples, text[1], language=language, complete=complete, progress=progress)
    if not complete and not _matches(found):
        heard = "".join(f"; Whisper hears {stretch.text[:60]!r}" for stretch in found.untranscribed[:1])
        raise ValueError(f"its transcript {text[0]} is not what is said in it{heard}")
    return found


def align_file(
    model: whisper.Whisper, name: str, file: BinaryIO, transcript: tuple[str, bytes] | None, options: Options,
    makes_clips: bool, progress: bool,
) -> Aligned:  # fmt: skip
    """Align or transcribe an open recording, and choose its clips if `makes_clips`.

    It opens no files, so it can run on a cluster worker that does not have them.
    """
    text = transcript and (transcript[0], transcripts.parse(transcript[1], transcript[0], options.encoding))
    if text and not text[1].text:
        raise ValueError(f"its transcript {text[0]} is empty: it has no words to align")
    samples = as_samples(decode(file, name)[0], name)
    found = _align(model, samples, text, options, progress)
    parts = clips.cut(found, options.min_seconds, options.max_seconds) if makes_clips else []
    if parts and found.language and options.min_confidence:
        parts = clip_check.checked(model, samples, parts, found.language, options.min_confidence, progress)
    return Aligned(found, parts)


def run_job(model: whisper.Whisper, job: Job, options: Options) -> Aligned | str:
    """Align one job in this process, and return the result, or a message if it failed."""
    try:
        with open_local_file(job.audio) as file:
            return align_file(model, str(job.audio), file, transcript_bytes(job), options, job.makes_clips, True)
    except Exception as error:  # one bad file must not stop the others
        return describe_failure(job.audio, error)


def _save(job: Job, found: Aligned, options: Options, started: int) -> None:
    made_from = provenance.inputs(job, started)
    for target in job.targets:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.atomic_write(target) as partial:
            if target.name.endswith(data_set.SUFFIX):
                data_set.write_clips(partial, job.audio, job.name, found.alignment.language, found.clips)
            else:
                named = replace(found.alignment, _recording=target.stem.removesuffix(RESULT_TAG))
                named.save(partial, rewrap=options.rewrap)
            provenance.record(target, partial, made_from, options.affecting(job, target))


def save_results(outcomes: Iterable[Outcome], options: Options) -> Iterator[Outcome]:
    """Write each result as it comes. Only this process writes, so a worker that dies leaves nothing."""
    started = time.time_ns()
    for job, outcome in outcomes:
        try:
            if isinstance(outcome, Aligned):
                _save(job, outcome, options, started)
        except (OSError, ValueError, MemoryError) as error:
            outcome = describe_failure(job.audio, error)
        yield job, outcome


def summary(job: Job, alignment: Alignment) -> str:
    lost, lacking = sum(not word.placed for word in alignment.words), alignment.untranscribed
    source = f"of {job.transcript.name}, {lost} not placed" if job.transcript else "transcribed"
    source += f" ({job.passed_over})" if job.passed_over and not job.transcript else ""
    if lacking:
        seconds = sum(stretch.end - stretch.start for stretch in lacking)
        source += (
            f", {seconds:.1f} s of untranscribed speech (first at {lacking[0].start:.1f} s: {lacking[0].text[:40]!r})"
        )
    return f"{job.audio}: {len(alignment.words)} words {source} -> {', '.join(map(str, job.targets))}"
