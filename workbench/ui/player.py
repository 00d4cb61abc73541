"""A picture whose words can be clicked and heard."""

from collections.abc import Sequence
from pathlib import Path

import anywidget
import traitlets
from torch import Tensor

from ..alignment.audio import RATE
from ..alignment.word import Word


class Player(anywidget.AnyWidget):
    """Like an Image, it takes a PNG as its `value`. `lane` is where the words go: left, bottom, width and height."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    value = traitlets.Bytes().tag(sync=True)
    samples = traitlets.Bytes().tag(sync=True)  # float32
    rate = traitlets.Int(RATE).tag(sync=True)
    seconds = traitlets.Float(1).tag(sync=True)
    words = traitlets.List(traitlets.Dict()).tag(sync=True)
    offset = traitlets.Float(0).tag(sync=True)  # the time of the first sample
    lane = traitlets.List(traitlets.Float()).tag(sync=True)

    def show(self, samples: Tensor, words: Sequence[Word], offset: float = 0, chosen: Word | None = None) -> None:
        with self.hold_sync():
            self.samples, self.seconds, self.offset = samples.numpy().tobytes(), len(samples) / RATE, offset
            self.words = [vars(word) | {"chosen": word is chosen} for word in words]
