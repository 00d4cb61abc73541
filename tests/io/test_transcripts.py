"""Text files as people have them give the words of a clean one, or say why not."""

import pytest

from tests.helpers import need
from workbench.io.transcripts import text_of

PLAIN = "“Café’s 2 naïve\n\n\nmen,” AT&T — paid €5\n1984\n"
SRT = """
2
00:00:02,000 --> 00:00:03,000 X1:10 X2:20
{\\an8}<font color="red">men,”</font> AT&amp;T

— paid €5
1984

1
00:00:01,000 --> 00:00:02,000
“Café’s <i>2</i>
naïve
"""
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE not said

intro
00:01.000 --> 00:02.000 align:start
<v Ann>“Café’s <c.loud>2</c> <00:01.500>naïve

00:02.000 --> 00:02.000

01:00:02.000 --> 01:00:03.000
men,” AT&amp;T&nbsp;— paid <ruby>€5<rt>five</rt></ruby>
1984
"""


@pytest.fixture
def read(tmp_path):
    def words(data, name="said.txt"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return text_of(tmp_path / name).split()

    need("srt"), need("webvtt")
    return words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.txt", PLAIN), ("a.SRT", SRT), ("a.vtt", VTT), ("cues.txt", SRT)])
def test_every_format_encoding_and_line_ending(read, encoding, name, text):
    for ending in ("\n", "\r\n", "\r", "\r\r\n"):
        assert read(text.replace("\n", ending).encode(encoding), name) == PLAIN.split()


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "viel Spaß…",
        "“at the café…” she said",
        "——————— 5µg, 1½in",
        "Größe für Übung",
        "ação, coração à mão",
        "það væri æðislegt",
        "“L’ÉTÉ”, n° 5",
    ],
)
def test_western_languages_in_windows_1252(read, text):
    assert read(text.encode("cp1252")) == text.split()


def test_utf_8_that_mixes_scripts_in_a_word(read):
    assert read("iPhoneを") == ["iPhoneを"]


def test_other_scripts_in_utf_16_with_no_mark(read):
    assert read("Привет, мир".encode("utf-16-le")) == ["Привет,", "мир"]


def test_captions_that_roll(read):
    cues = ["one<00:01.200><c> two</c>", "one two\n ", "one two\nthree<00:03.200><c> three</c>"]
    text = "".join(f"\n00:0{at}.000 --> 00:0{at + 1}.000\n{cue}\n" for at, cue in enumerate(cues, 1))
    assert read("WEBVTT\n" + text) == ["one", "two", "three", "three"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "Привет, как дела".encode("cp1251"), "is not text in UTF-8, UTF-16 or Windows-1252"),
        ("a.txt", "今日は東京に行きます".encode("shift_jis"), "is not text in UTF-8"),
        ("a.txt", "你好，世界".encode("gbk"), "is not text in UTF-8"),
        ("a.txt", "Zażółć gęślą jaźń".encode("cp1250"), "is not text in UTF-8"),
        ("a.txt", "déjà vu à".encode()[:-1], "is UTF-8, but damaged or cut off at byte 10"),
        ("a.txt", "cut off".encode("utf-16")[:-1], "is UTF-16, but damaged"),
        ("a.docx", b"PK\x03\x04\x14\x00\x06\x00\x08\x00[Content_Types].xml", "is not plain text"),
        ("a.txt", b"{\\rtf1 hello}", "is not plain text"),
        ("a.srt", "only words", "starts neither with WEBVTT nor with a cue"),
        ("a.srt", SRT.replace("00:00:01,000", "00:01"), "is not valid SubRip"),
        ("a.vtt", VTT.replace("01:00:02.000", "soon"), "is not valid WebVTT"),
        ("a.vtt", VTT.replace("\n1984", "\n\n1984"), "is not valid WebVTT: '1984' is in no cue"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_named(read, name, data, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read(data, name)


def test_a_path_is_a_file_and_a_str_is_text(read, tmp_path):
    assert (read("", "said.srt"), text_of("lost.txt")) == ([], "lost.txt")
    with pytest.raises(ValueError, match="pass Path"):
        text_of(str(tmp_path / "said.srt"))
