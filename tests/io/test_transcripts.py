"""Text files as people have them give the words of a clean one, or say why not."""

import pytest

from tests.helpers import need
from workbench.io.transcripts import read_transcript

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
        return read_transcript(tmp_path / name).split()

    need("pysubs2"), need("chardet")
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
        "Grüße, und viel Spaß…",
        "a naïve résumé",
        "the piñata of Mr Müller",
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


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела", "cp1251"),
        ("今日は東京に行きます", "shift_jis"),
        ("你好，世界", "gbk"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Dobrý den, chtěl bych jízdenku do Prahy.", "cp1250"),
        ("Günaydın, nasılsınız? Teşekkürler.", "cp1254"),
    ],
)
def test_other_code_pages(read, text, encoding):
    assert read(text.encode(encoding)) == text.split()


def test_an_accent_far_into_a_long_file(read):
    assert read(("word " * 100_000 + "café").encode("cp1252"))[-1] == "café"


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["in\n1984", "or\n85"], "in 1984 or 85"),
        (["1984", "", "7"], "1984 7"),
        (["{sic} C:\\New\\home", "x < y", "then --> now"], "{sic} C:\\New\\home x < y then --> now"),
        (["a\n\nb", "c"], "a b c"),
    ],
)
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_text_that_resembles_the_formats_own_syntax(read, kind, cues, expected):
    text = "".join(f"\n{at}\n00:00:0{at}.000 --> 00:00:0{at + 1}.000\n{cue}\n" for at, cue in enumerate(cues, 1))
    assert read("WEBVTT\n" * (kind == "vtt") + text, f"a.{kind}") == expected.split()


def test_webvtt_comments_identifiers_and_inline_timestamps_are_not_speech(read):
    cues = [
        "first\n00:01.000 --> 00:02.000",
        "NOTE one\ntwo",
        "2nd\n00:02.000 --> 00:03.000\na<00:02.200> b<00:02.400> c",
    ]
    assert read("\n\n".join(["WEBVTT", *cues, "NOTE end"])) == ["a", "b", "c"]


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
        ("a.txt", "déjà vu à".encode()[:-1], "is UTF-8, but damaged or cut off at byte 10"),
        ("a.txt", "cut off".encode("utf-16")[:-1], "is UTF-16, but damaged"),
        ("a.docx", b"PK\x03\x04\x14\x00\x06\x00\x08\x00[Content_Types].xml", "is not plain text"),
        ("a.txt", b"{\\rtf1 hello}", "is not plain text"),
        ("a.srt", "only words", "starts neither with WEBVTT nor with a cue"),
        ("a.srt", SRT.replace("00:00:01,000", "00:01"), "is not valid SubRip"),
        ("a.vtt", VTT.replace("01:00:02.000", "soon"), "is not valid WebVTT"),
        ("a.vtt", VTT.replace("00:01.000 -->", "soon -->"), "is not valid WebVTT"),
        ("a.srt", SRT + "\n3\n00:00:0", "is not valid SubRip"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_named(read, name, data, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read(data, name)


def test_a_path_is_a_file_and_a_str_is_text(read, tmp_path):
    assert (read("", "said.srt"), read_transcript("lost.txt")) == ([], "lost.txt")
    with pytest.raises(ValueError, match="pass Path"):
        read_transcript(str(tmp_path / "said.srt"))
