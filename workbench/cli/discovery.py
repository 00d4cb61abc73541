"""Finds the recordings of a folder tree, and the transcript of each."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..io import transcripts
from ..io.audio import SUFFIXES
from . import data_set

RESULT_TAG = ".aligned"  # in a result's name, so that talk.srt is never both a transcript and a result
_LANGUAGE_TAG = re.compile(r"(.+?)\.([a-z]{2,3})(?:[-_]\w+)*(?:\.(?:sdh|cc|hi|default))?")  # .eng, .en-GB, .en.sdh


class Job(NamedTuple):
    """Describes one recording, its transcript if it has one, and the result files to write."""

    audio: Path
    transcript: Path | None
    targets: list[Path]
    passed_over: str = ""  # why no file of the same name was taken as its transcript
    name: str = ""  # the recording's path in the tree

    @property
    def makes_clips(self) -> bool:
        return any(target.name.endswith(data_set.SUFFIX) for target in self.targets)


def _key(name: str) -> str:
    """Normalise a file name for comparison.

    macOS stores an accent separately from its letter, and both macOS and Windows ignore case.
    """
    return unicodedata.normalize("NFC", name).casefold()


def _language(code: str) -> str:
    """Return the language's two-letter code if it has one, so that "ger" and "deu" both give "de"."""
    from babel.core import get_global

    return str(get_global("language_aliases").get(code, code))


def _choose(audio: Path, candidates: Sequence[tuple[Path, str]], language: str | None) -> tuple[Path | None, str]:
    """Choose a recording's transcript from the files that share its name, each given with its language tag.

    Return the transcript and "", or None and the reason why no file was chosen.
    """
    usable = [(path, tag) for path, tag in candidates if path.suffix.lower() in transcripts.SUFFIXES]
    wanted = (each for each in usable if language and each[1] == _language(language))
    usable = [each for each in usable if not each[1]] or list(wanted) or usable
    if len({tag for _, tag in usable}) > 1:
        return None, f"there is a choice of {', '.join(path.name for path, _ in usable)}; --language picks one"
    if not usable:
        refused = [path.name for path, _ in candidates if path.suffix.lower() in transcripts.REFUSED]
        return None, f"{refused[0]} is in no format of transcripts" if refused else ""

    def preference(path: Path) -> tuple[bool, bool, int]:
        is_own = path.name.startswith(f"{audio.name}.")  # talk.wav.txt belongs to talk.wav, not to talk.mp3
        return not is_own, not path.name.startswith(audio.stem), transcripts.SUFFIXES.index(path.suffix.lower())

    return min((path for path, _ in usable), key=preference), ""


def _jobs(
    folder: Path,
    names: Iterable[str],
    output: Path,
    inner: Path,
    formats: Sequence[str],
    language: str | None,
    given: Path | None = None,
) -> Iterator[Job]:
    """Yield a job for each recording among `names`, and for `given` whatever its extension. Hidden files are skipped.

    `inner` is the path of `folder` within the tree, and so also the path of its results within `output`.
    """
    paths = [folder / name for name in sorted(names) if not name.startswith(".")]
    recordings, named = defaultdict[str, list[Path]](list), defaultdict[str, list[tuple[Path, str]]](list)
    for path in [path for path in paths if path.suffix.lower() in SUFFIXES] + ([given] if given else []):
        recordings[path.stem].append(path)
    stems = set(map(_key, recordings))
    for path in paths:
        named[stem := _key(path.stem)].append((path, ""))
        if stem not in stems and (tagged := _LANGUAGE_TAG.fullmatch(stem)) and f".{tagged[2]}" not in SUFFIXES:
            named[tagged[1]].append((path, _language(tagged[2])))
    for same_stem in recordings.values():
        for audio in same_stem:
            # Where names differ only in case, a file belongs to the recording that it matches exactly.
            own = [
                each for each in named[_key(audio.stem)] if each[0].stem == audio.stem or each[0].stem not in recordings
            ]
            transcript, passed_over = _choose(audio, named[_key(audio.name)] + own, language)
            stem = audio.name if len(same_stem) > 1 else audio.stem  # talk.wav beside talk.mp3
            results = (inner / f"{stem}{RESULT_TAG}.{name}" for name in formats)
            targets = [output / (data_set.loadable(path) if path.suffix == ".clips" else path) for path in results]
            yield Job(audio, transcript, targets, passed_over, (inner / audio.name).as_posix())


def find(
    path: Path, output: Path | None, formats: Sequence[str], language: str | None = None
) -> tuple[list[Job], list[str]]:
    """Return a job for each recording, and errors for unreadable folders. `output` mirrors the tree under `path`."""
    jobs, failures = list[Job](), list[str]()
    if not path.is_dir():
        names = [name for name in next(os.walk(path.parent), ("", [], []))[2] if name != path.name]
        found = _jobs(path.parent, names, output or path.parent, Path(), formats, language, path)
        return [job for job in found if job.audio == path], []
    for name, inner, files in os.walk(
        path, onerror=lambda error: failures.append(f"{error.filename}: {error.strerror}")
    ):
        inner[:] = sorted(each for each in inner if not each.startswith(".") and not each.endswith(data_set.SUFFIX))
        if os.access(name, os.X_OK):
            jobs += _jobs(Path(name), files, output or path, Path(name).relative_to(path), formats, language)
        else:  # its names can be listed, but nothing in it can be opened
            failures.append(f"{name}: Permission denied")
            inner.clear()
    return jobs, failures
