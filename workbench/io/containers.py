"""Parses containers for three things that FFmpeg does not report, and that would silently shift or lose word times.

The first is truncation: for WAV and Ogg, FFmpeg reports whatever length it finds, and for MP3 and Matroska it may
estimate the length from the bit rate. The second is files that were joined end to end, of which FFmpeg may read only
the first. The third is damaged Ogg pages.
"""

import itertools
import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_WAVE = re.compile(rb"(?s)(?:RIFF|RF64|BW64)....WAVE")
# How a file begins: WAV, AIFF, MP4, FLAC, Wave64, SPHERE, CAF, AU, WMA and Matroska. None occurs by chance.
_SIGNATURES = rb"""RIFF....WAVE RF64....WAVE FORM....AIF[FC] \0\0..ftyp\w{3} fLaC[\0\x80]\0\0\x22 riff\x2e\x91\xcf\x11
NIST_1A\n caff\0\x01\0\0 \.snd\0\0\0 \x30\x26\xb2\x75\x8e\x66\xcf\x11 \x1a\x45\xdf\xa3.{1,8}\x42\x86\x81""".split()
_MATROSKA = b"\x1a\x45\xdf\xa3"
_CUT_OFF = "is cut off: it ends before the sound that it announces"
_BLOCK, _MAX_STRAY = 1 << 22, 2048  # bytes per search, and the most junk that may follow a WAV file's chunks


def _read_at(file: BinaryIO, place: int, count: int) -> bytes:
    file.seek(place)
    return file.read(count)


def _id3_size(head: bytes) -> int:
    """Return the size in bytes of the ID3 tag that `head` begins with, or 0 if there is none."""
    return 10 + sum(byte << 7 * index for index, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0


def _wave_chunks(file: BinaryIO, start: int, size: int) -> Iterator[tuple[bytes, int | None]]:
    """Yield the name and end offset of each chunk of the WAV file at `start`. An unknown end is None."""
    at, rf64_length = start + 12, 0
    while at + 8 <= size and not _WAVE.match(head := _read_at(file, at, 24)):
        kind, length = struct.unpack_from("<4sI", head)
        if kind == b"ds64":
            rf64_length = int.from_bytes(head[16:], "little")
        if kind == b"data" and not 0 < length < 0x7FFF0000:  # the length is a placeholder, as when written to a pipe
            length = rf64_length if rf64_length < 1 << 62 else 0
            if not length:
                yield kind, None
                return
        if kind != b"data" and not (re.fullmatch(rb"[\w ]{4}", kind) and at + 8 + length <= size):
            return
        yield kind, at + 8 + length
        at += 8 + length + length % 2


def _wave_fault(file: BinaryIO, size: int) -> str:
    """Return why a WAV file's header disagrees with its size, or "" if it does not."""
    chunks = list(_wave_chunks(file, 0, size))
    if not (sounds := [end for kind, end in chunks if kind == b"data"]) or (end := chunks[-1][1]) is None:
        return ""
    rest = _read_at(file, end, _BLOCK).strip(b"\0")
    rest = rest[_id3_size(rest) :]
    if len(sounds) > 1 or (len(rest) > _MAX_STRAY and not rest.startswith((b"id3", b"LIST", b"APETAGEX"))):
        return "holds more sound than its header announces, as if it was written in pieces; save it again as one file"
    return _CUT_OFF * (end - 1 > size)


def _matroska_size(file: BinaryIO, start: int = 0) -> int:
    """Return the size in bytes that the Matroska file at `start` declares, or 0 if it declares none.

    The segment's size is an EBML variable-length integer. If all its bits are 1, it is unknown, as in a live stream.
    """
    before, found, rest = _read_at(file, start, 128).partition(b"\x18\x53\x80\x67")
    if not found or len(rest) < 8 or not rest[0]:
        return 0
    count = 9 - rest[0].bit_length()
    length = int.from_bytes(rest[:count]) & (unknown := (1 << 7 * count) - 1)
    return 0 if length == unknown else len(before) + 4 + count + length


def _mp3_size(file: BinaryIO, head: bytes) -> int:
    """Return a lower bound on an MP3 file's size in bytes, or 0 if it declares none.

    The size is in the Xing or Info header of the first frame, after any ID3 tag. It may include that tag.
    """
    tag = _id3_size(head)
    frame = _read_at(file, tag, 64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if frame[:1] != b"\xff" or not 0 < at <= len(frame) - 16 or frame[at + 7] & 3 != 3:
        return 0
    return int.from_bytes(frame[at + 12 : at + 16]) - 2048  # encoders differ by a frame


def _ogg_pages(file: BinaryIO, size: int) -> list[tuple[int, bool]]:
    """Return the end offset of each Ogg page, and whether the page begins a stream."""
    at, pages = 0, []
    while at < size and (head := _read_at(file, at, 282).ljust(282, b"\0"))[:4] == b"OggS":
        at += 27 + head[26] + sum(head[27 : 27 + head[26]])
        pages.append((at, bool(head[5] & 2)))
    return pages


def fault(file: BinaryIO) -> str:
    """Return why FFmpeg would silently decode only a part of the sound, or "" if it would decode all of it."""
    size, head = file.seek(0, os.SEEK_END), _read_at(file, 0, 12)
    if _WAVE.match(head):
        return _wave_fault(file, size)
    if head[:4] == b"OggS":
        return _CUT_OFF * (_ogg_pages(file, size)[-1][0] > size)
    return _CUT_OFF * ((_matroska_size(file) if head[:4] == _MATROSKA else _mp3_size(file, head)) > size)


def _announced_end(file: BinaryIO, start: int, size: int) -> int:
    """Return the offset up to which the file at `start` declares its own data.

    A file signature before that offset is embedded data, and not the start of a joined file.
    """
    if _WAVE.match(head := _read_at(file, at := start, 16)):
        return max([start + 1, *(end for _, end in _wave_chunks(file, start, size) if end)])
    if head[:4] == _MATROSKA:
        return start + max(_matroska_size(file, start), 1)
    if head[4:8] != b"ftyp":
        return start + 1
    while at == start or re.fullmatch(rb"(?!ftyp)[ -~]{4}", head[4:8]):  # MP4's boxes
        length = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        head = _read_at(file, at := min(at + length, size) if length >= 8 else size, 16)
    return at


def piece_offsets(file: BinaryIO) -> list[int]:
    """Return the offset of each file after the first, if several were joined end to end.

    For MP3 and AAC the list is empty, because FFmpeg reads across their joins.
    """
    size, offsets = file.seek(0, os.SEEK_END), [0]
    patterns = (re.compile(each, re.DOTALL) for each in _SIGNATURES)
    if not (signature := next((each for each in patterns if each.match(_read_at(file, 0, 16))), None)):
        pages = itertools.pairwise(_ogg_pages(file, size))
        return [end for (end, begins), (_, next_begins) in pages if next_begins > begins]
    at = _announced_end(file, 0, size)
    while at < size:
        if found := signature.match(_read_at(file, at, 16)) or signature.search(_read_at(file, at, _BLOCK + 16)):
            offsets.append(at + found.start())
        at = _announced_end(file, offsets[-1], size) if found else at + _BLOCK
    return offsets[1:]


def damaged_ogg_pages(file: BinaryIO) -> int:
    """Count the Ogg pages that fail their checksum, plus one if junk takes the place of the stream's last page."""
    size = file.seek(0, os.SEEK_END)
    ends, damaged, is_last = [end for end, _ in _ogg_pages(file, size)], 0, True
    for start, end in itertools.pairwise([0, *ends]):
        page = _read_at(file, start, end - start)
        # Ogg's CRC is zlib's with the order of the bits reversed, and no inversion at either end.
        crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        damaged, is_last = damaged + (crc.to_bytes(4).translate(_REVERSED_BITS) != page[22:26]), bool(page[5] & 4)
    return damaged + (not is_last and ends[-1] < size)
