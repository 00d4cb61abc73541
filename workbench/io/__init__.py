"""Audio, transcripts, subtitles and result files. Nothing here knows about a model."""
