"""Moves a panel's controls through all their values, and checks that its picture can be read."""

import contextlib
import dataclasses
import hashlib
import itertools
from unittest import mock

import numpy as np
import pytest

from tests.helpers import in_matrix
from workbench.bench.suites.builtin import BuiltinBenchmark
from workbench.ui.plots import NotebookFigure

quickly_or_in_full = pytest.mark.parametrize("quickly", [True, *in_matrix(False)], ids=["quickly", "in_full"])


def _digest(figure):
    """Stands in for a figure's PNG. It differs if anything that is plotted differs."""
    digest = hashlib.sha256()
    for axes in figure.axes:
        data = [line.get_xydata() for line in axes.lines] + [image.get_array() for image in axes.images]
        data += [bar.get_extents().get_points() for bar in axes.patches]
        digest.update(b"".join(np.asarray(each).tobytes() for each in data))
        digest.update(repr([axes.get_title("left"), *(text.get_text() for text in axes.texts)]).encode())
    return b"\x89PNG" + digest.digest()


@contextlib.contextmanager
def _without_rendering_or_compiling():
    """The kernel is still checked and timed, its figure built, and its Triton launch made."""

    def cross_compile(benchmark, config, card):
        benchmark.make_launch({**benchmark.default_config(), **config})
        return dataclasses.replace(real(benchmark, {}, "H100"), card=card)  # the default, from Triton's cache

    real = BuiltinBenchmark.cross_compile
    with (
        mock.patch.object(NotebookFigure, "_repr_png_", _digest),
        mock.patch.object(BuiltinBenchmark, "cross_compile", cross_compile),
    ):
        yield


def assert_legible(figure):
    """Every label and legend lies inside the figure, and none covers another."""
    figure.draw_without_rendering()
    texts = [text for part in (figure, *figure.axes) for text in part.texts if text.get_text()]
    boxes = {each: each.get_window_extent() for each in (*texts, *figure.legends)}
    assert not [each for each, box in boxes.items() if figure.bbox.padded(1).count_contains(box.corners()) < 4]
    assert not [(a, b) for a, b in itertools.combinations(boxes, 2) if boxes[a].padded(-1).overlaps(boxes[b])]


def visit_every_value(panel, names=None, quickly=False):
    """Each value must draw a view of its own, and coming back to the first must draw the first one again.

    With `quickly`, only the values next to the first are rendered and cross-compiled, which is most of a move's time.
    """

    def view():
        assert panel._result.error is None, (name, control.value)
        assert bytes(panel._result.image.value[:4]) == b"\x89PNG"
        return bytes(panel._result.image.value), panel._result.status.value

    for name in names or panel._controls:
        control = panel._controls[name]
        start, views = control.index, {}
        for index in sorted(range(len(control.options)), key=lambda index: index != start):
            with _without_rendering_or_compiling() if quickly and abs(index - start) > 1 else contextlib.nullcontext():
                control.index = index
            views[index] = view()
        assert len(set(views.values())) == len(views), name
        control.index = start
        assert view() == views[start], name
