"""Plots, which turn data into figures, and panels, which are thin widgets over them."""

from .cells import skip_cells_without_triton
from .listing import source
from .panels.alignment import AlignmentPanel
from .panels.context import ContextPanel
from .panels.filter import FilterPanel
from .panels.linear import LinearPanel
from .panels.timeline import TimelinePanel
from .panels.tuning import TuningPanel
from .panels.wavefront import WavefrontPanel
from .panels.workarounds import WorkaroundPanel
from .plots.benchmark import plot_roofline
from .plots.compat import plot_costs
from .plots.dispatch import plot_graph, plot_plan, plot_relax, plot_waterfall
from .plots.kernels import plot_spectrograms, plot_speeds

__all__ = [
    "AlignmentPanel",
    "ContextPanel",
    "FilterPanel",
    "LinearPanel",
    "TimelinePanel",
    "TuningPanel",
    "WavefrontPanel",
    "WorkaroundPanel",
    "plot_costs",
    "plot_graph",
    "plot_plan",
    "plot_relax",
    "plot_roofline",
    "plot_spectrograms",
    "plot_speeds",
    "plot_waterfall",
    "skip_cells_without_triton",
    "source",
]
