"""Plots, which turn data into figures, and panels, which are thin widgets over them."""

from .filter_panel import FilterPanel
from .listing import source
from .plots import plot_spectrograms, plot_speeds
from .tuning_panel import TuningPanel

__all__ = ["FilterPanel", "TuningPanel", "plot_spectrograms", "plot_speeds", "source"]
