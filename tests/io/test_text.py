import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import need
from workbench.io.text import spelling, split


def words(text):
    return [word for _, word in split(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don't  stop—now,\r\nR&D & 5 %", "Don't|stop—|now,|R&D|&|5|%"),
        (">> so--well...anti-war …and", ">> so--|well...|anti-war|…and"),
        ("— ¿ Qué tal ? ( bien )", "— ¿ Qué|tal ?|( bien )"),
        ("<b> --> =1+1", "<b> -->|=1+1"),
        ("- Who?\n- Me - yes", "- Who?|- Me -|yes"),
        ("... 😀", "... 😀"),
        ("我们今天去北京，「好吗」？iPhone15很贵", "我们|今天|去|北京，|「好|吗」？|iPhone15|很|贵"),
        ("コーヒーを飲む。", "コーヒー|を|飲む。"),
        ("วันนี้อากาศดีมาก", "วัน|นี้|อากาศ|ดี|มาก"),
        ("안녕하세요 세계 नमस्ते दुनिया", "안녕하세요|세계|नमस्ते|दुनिया"),
    ],
)
def test_words(text, expected):
    need("icu4py")
    assert words(text) == expected.split("|")


@given(st.text(st.sampled_from(list("aé \n(«.—😀\u0301\u200d今はกั𠮷1")), max_size=20))
def test_nothing_is_lost_and_every_word_can_be_spelled(text):
    need("icu4py")
    assert "".join(space + word for space, word in split(text)).split() == text.split()
    assert all(spelling(word) for word in words(text))
