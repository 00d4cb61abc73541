"""Subtitles and lyrics: reading them, giving them new times, and writing new ones."""
