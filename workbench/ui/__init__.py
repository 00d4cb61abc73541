"""Plots, which turn data into figures, and panels, which are thin widgets over them."""

from .alignment_panel import AlignmentPanel
from .compat_plots import plot_costs
from .filter_panel import FilterPanel
from .listing import source
from .plots import plot_spectrograms, plot_speeds
from .tuning_panel import TuningPanel
from .wavefront_panel import WavefrontPanel
from .workaround_panel import WorkaroundPanel

__all__ = [
    "AlignmentPanel",
    "FilterPanel",
    "TuningPanel",
    "WavefrontPanel",
    "WorkaroundPanel",
    "plot_costs",
    "plot_spectrograms",
    "plot_speeds",
    "source",
]
