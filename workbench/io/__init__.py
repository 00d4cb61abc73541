"""Reads and writes audio, transcripts, subtitles and results. Nothing here knows about a model."""
