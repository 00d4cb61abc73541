"""Reads subtitles and lyrics, gives them new times, and writes new ones."""
