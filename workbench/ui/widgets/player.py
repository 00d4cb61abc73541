"""A picture whose words can be clicked and heard."""

from collections.abc import Sequence
from pathlib import Path

import anywidget
import traitlets
from torch import Tensor

from ...io.audio import RATE
from ...io.word import Word
from ..plots.alignment import lane_places


class Player(anywidget.AnyWidget):
    """Shows a PNG, its `value`, with words to click. `lane` is where the words go: left, bottom, width and height."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    value = traitlets.Bytes().tag(sync=True)
    samples = traitlets.Bytes().tag(sync=True)  # float32
    rate = traitlets.Int(RATE).tag(sync=True)
    first = traitlets.Float(0).tag(sync=True)  # the time of the first sample
    seconds = traitlets.Float(1).tag(sync=True)  # the length of the view
    words = traitlets.List(traitlets.Dict()).tag(sync=True)
    offset = traitlets.Float(0).tag(sync=True)  # the time at the left edge
    lane = traitlets.List(traitlets.Float()).tag(sync=True)

    def show(
        self, samples: Tensor, words: Sequence[Word], view: tuple[float, float], chosen: Word | None = None
    ) -> None:
        """Send the browser these words, the samples in view, and the rest of any word that an edge of the view cuts."""
        start, stop = view
        first = round(min([start, *(word.start for word in words)]) * RATE)
        last = round(max([stop, *(word.end for word in words)]) * RATE)
        with self.hold_sync():
            self.samples, self.first = samples[first:last].numpy().tobytes(), first / RATE
            self.offset, self.seconds = start, stop - start
            self.words = [
                vars(word) | {"letters": [], "chosen": word == chosen, "row": row, "fits": fits}
                for word, (row, fits) in zip(words, lane_places(words, view), strict=True)
            ]
