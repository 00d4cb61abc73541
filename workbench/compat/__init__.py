"""Finds out what this machine can run, and works around what it cannot. Importing this does not import torch."""

from .doctor import diagnose, settings
from .profiles import apply, workarounds
from .simulation import simulate_zluda

__all__ = ["apply", "diagnose", "settings", "simulate_zluda", "workarounds"]
