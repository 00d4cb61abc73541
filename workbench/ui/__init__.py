"""Plots, which turn data into figures, and panels, which are thin widgets over them."""

from .alignment_panel import AlignmentPanel
from .compat_plots import plot_costs
from .dispatch_plots import plot_plan, plot_relax, plot_waterfall
from .filter_panel import FilterPanel
from .linear_panel import LinearPanel
from .listing import source
from .plots import plot_spectrograms, plot_speeds
from .timeline_panel import TimelinePanel
from .tuning_panel import TuningPanel
from .wavefront_panel import WavefrontPanel
from .workaround_panel import WorkaroundPanel

__all__ = [
    "AlignmentPanel",
    "FilterPanel",
    "LinearPanel",
    "TimelinePanel",
    "TuningPanel",
    "WavefrontPanel",
    "WorkaroundPanel",
    "plot_costs",
    "plot_plan",
    "plot_relax",
    "plot_spectrograms",
    "plot_speeds",
    "plot_waterfall",
    "source",
]
