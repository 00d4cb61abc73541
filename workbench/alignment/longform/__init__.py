"""Aligns recordings of any length. `pipeline.py` calls the stages in order."""
