"""Where the data that comes with the project is."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"  # a wheel, or the checkout
CLIP = DATA / "speech.wav"
