import re
import shutil

import pytest

import workbench as wb
from tests.helpers import need
from tests.speech import SAMPLES, TEXT, TIMES, error
from workbench import cli
from workbench.alignment import evaluation
from workbench.io.word import Interval


def text_grid(tiers):
    """In Praat's short format."""
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, 8, "<exists>", len(tiers)]
    for name, intervals in tiers.items():
        lines += ['"IntervalTier"', f'"{name}"', 0, 8, len(intervals)]
        lines += [item for start, end, word in intervals for item in (start, end, f'"{word}"')]
    return "\n".join(map(str, lines)) + "\n"


def test_both_formats_are_scored_and_a_bad_or_empty_clip_affects_no_other(tiny, tmp_path, capsys):
    need("av")
    for name in ("a/SA1.WAV", "b.wav", "empty.wav", "bad.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(wb.bench.clip(), tmp_path / name)
    shutil.copy(wb.bench.clip().with_suffix(".wrd"), tmp_path / "a/SA1.WRD")
    (tmp_path / "a/SA1.TXT").write_text(f"0 {len(SAMPLES)} {TEXT}\n")
    words = [(0, 0.1, ""), (0.1, 0.2, "SIL"), *((*at, word) for at, word in zip(TIMES, TEXT.split(), strict=True))]
    (tmp_path / "b.TextGrid").write_text(text_grid({"phones": [(0, 8, "a")], "words": words}), encoding="utf-16")
    (tmp_path / "empty.wrd").touch()
    (tmp_path / "bad.wrd").write_text("0.1 0.2 seconds")
    (tmp_path / "lonely.wrd").touch()

    assert cli.main(["evaluate", str(tmp_path), "--model", "tiny", "--language", "en"]) == 1
    printed, complaints = capsys.readouterr()
    assert "tiny, 3 clips, 44 words" in printed
    for method in ("workbench", "whisper"):
        expected = error(wb.align(tiny, SAMPLES, TEXT, language="en", method=method))
        assert float(re.search(rf"^{method} +([\d.]+) ms", printed, re.MULTILINE)[1]) == pytest.approx(
            expected, abs=0.06
        )
    assert re.search(r"line 1 of bad\.wrd.*\n.*no lonely\.wav.*\n.*2 of 5 clips", complaints)


def test_a_label_of_several_words_and_a_transcript_that_differs(tmp_path):
    labels = [Interval("new york", 1, 2), Interval("anti", 2, 3)]
    assert evaluation.errors([(1.01, 1.5), (1.5, 1.98), (2, 3.5)], labels) == [10, 20, 0, 500]
    (tmp_path / "a.wav").touch()
    (tmp_path / "a.wrd").write_text("0 1 anti\n1 2 slavery\n")
    for transcript, text in (("Anti-slavery!", "Anti slavery!"), ("Pro-slavery", "anti slavery")):
        (tmp_path / "a.txt").write_text(transcript)
        assert evaluation.clip_of(tmp_path / "a.wrd").text == text


@pytest.mark.parametrize(
    ("content", "message"), [("nonsense", "is not a TextGrid"), (text_grid({"x": [], "y": []}), "named 'words'")]
)
def test_a_bad_text_grid_is_named(tmp_path, content, message):
    (tmp_path / "a.wav").touch()
    (tmp_path / "a.TextGrid").write_text(content)
    with pytest.raises(ValueError, match=message):
        evaluation.clip_of(tmp_path / "a.TextGrid")


def test_refusals(tmp_path, capsys):
    data = str(wb.bench.clip().parent)
    for arguments, message in (
        ([str(tmp_path / "lost")], "is not a folder"),
        ([str(tmp_path)], "holds no .wrd"),
        ([data, "--model", "bsae"], "'bsae' is not a file"),
    ):
        assert cli.main(["evaluate", *arguments]) == 1
        assert message in capsys.readouterr().err
