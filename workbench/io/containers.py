"""Reads containers for three things that FFmpeg does not report, and that would silently shift or lose word times.

One is truncation: for WAV and Ogg, FFmpeg reports whatever length it finds, and for MP3 and Matroska it may estimate
one from the bit rate. The others are damaged Ogg pages, and where the streams of a chained Ogg file begin.
"""

import itertools
import os
import struct
import zlib
from typing import BinaryIO

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _read_at(file: BinaryIO, place: int, count: int) -> bytes:
    file.seek(place)
    return file.read(count)


def _wave_size(file: BinaryIO, size: int) -> int:
    at, rf64_length = 12, 0
    while at + 8 <= size:
        kind, length = struct.unpack("<4sI", _read_at(file, at, 8))
        if kind == b"ds64":
            rf64_length = int.from_bytes(_read_at(file, at + 16, 8), "little")
        if kind == b"data":  # a writer to a pipe cannot seek back, and leaves a huge placeholder length
            return at + 7 + (length if length < 0x7FFF0000 else rf64_length if rf64_length < 1 << 62 else 0)
        at += 8 + length + length % 2
    return 0


def _matroska_size(file: BinaryIO) -> int:
    """The segment size is an EBML variable-length integer. All ones mean unknown, as in a live stream."""
    before, found, rest = _read_at(file, 0, 128).partition(b"\x18\x53\x80\x67")
    if not found or len(rest) < 8 or not rest[0]:
        return 0
    count = 9 - rest[0].bit_length()
    length = int.from_bytes(rest[:count]) & (unknown := (1 << 7 * count) - 1)
    return 0 if length == unknown else len(before) + 4 + count + length


def _mp3_size(file: BinaryIO, head: bytes) -> int:
    """From the Xing or Info header in the first frame, after any ID3 tag. Its byte count may include that tag."""
    tag = 10 + sum(byte << 7 * index for index, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
    frame = _read_at(file, tag, 64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if frame[:1] != b"\xff" or not 0 < at <= len(frame) - 16 or frame[at + 7] & 3 != 3:
        return 0
    return int.from_bytes(frame[at + 12 : at + 16]) - 2048  # encoders differ by a frame


def _ogg_pages(file: BinaryIO, size: int) -> list[tuple[int, bool]]:
    """Where each page ends, and whether it begins a stream."""
    at, pages = 0, []
    while at < size and (head := _read_at(file, at, 282).ljust(282, b"\0"))[:4] == b"OggS":
        at += 27 + head[26] + sum(head[27 : 27 + head[26]])
        pages.append((at, bool(head[5] & 2)))
    return pages


def is_truncated(file: BinaryIO) -> bool:
    size, head = file.seek(0, os.SEEK_END), _read_at(file, 0, 12)
    if head[:4] in (b"RIFF", b"RF64", b"BW64") and head[8:] == b"WAVE":
        return _wave_size(file, size) > size
    if head[:4] == b"OggS":
        return _ogg_pages(file, size)[-1][0] > size
    return (_matroska_size(file) if head[:4] == b"\x1a\x45\xdf\xa3" else _mp3_size(file, head)) > size


def ogg_chain_offsets(file: BinaryIO) -> list[int]:
    """Where each later stream of a chained Ogg file starts. FFmpeg cannot decode Vorbis across a change of rate."""
    pages = _ogg_pages(file, file.seek(0, os.SEEK_END))
    return [end for (end, begins), (_, next_begins) in itertools.pairwise(pages) if next_begins > begins]


def damaged_ogg_pages(file: BinaryIO) -> int:
    """Those that fail their checksum, and one more if the pages stop before their stream's last."""
    size = file.seek(0, os.SEEK_END)
    ends, damaged, is_last = [end for end, _ in _ogg_pages(file, size)], 0, True
    for start, end in itertools.pairwise([0, *ends]):
        page = _read_at(file, start, end - start)
        # Ogg's CRC is zlib's with the order of the bits reversed, and no inversion at either end.
        crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        damaged, is_last = damaged + (crc.to_bytes(4).translate(_REVERSED_BITS) != page[22:26]), bool(page[5] & 4)
    return damaged + (not is_last and ends[-1] < size)
