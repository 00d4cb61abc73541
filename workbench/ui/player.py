"""A picture whose words can be clicked and heard."""

from pathlib import Path

import anywidget
import traitlets

from ..alignment.audio import RATE


class Player(anywidget.AnyWidget):
    """Like an Image, it takes a PNG as its `value`. `lane` is where the words go: left, bottom, width and height."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    value = traitlets.Bytes().tag(sync=True)
    samples = traitlets.Bytes().tag(sync=True)  # float32
    rate = traitlets.Int(RATE).tag(sync=True)
    seconds = traitlets.Float(1).tag(sync=True)
    words = traitlets.List(traitlets.Dict()).tag(sync=True)
    lane = traitlets.List(traitlets.Float()).tag(sync=True)
