import json
import runpy

import numpy as np

import workbench as wb
from tests.conftest import ROOT
from tests.helpers import need
from workbench.alignment.core import calibration, heads


def test_a_short_calibration_stays_near_the_shipped_one(tiny, tmp_path, monkeypatch):
    need("av")
    main = runpy.run_path(str(ROOT / "scripts/calibrate.py"))["main"]
    main.__globals__.update(MODELS=("tiny",), EPOCHS=2, WINDOWS=5)
    monkeypatch.setattr(calibration, "FILE", tmp_path / "calibration.json")
    monkeypatch.setattr(calibration, "WEIGHTS", shipped := calibration.WEIGHTS)
    main([wb.bench.clip().with_suffix(".wrd")])
    written = json.loads(calibration.FILE.read_text())
    assert written["models"]["tiny"]["fingerprint"] == heads.fingerprint(tiny)
    assert written["models"]["tiny"]["heads"][0][:2] == list(next(iter(heads.heads_for(tiny))))
    assert 0 < np.abs(np.subtract(np.transpose(list(written["weights"].values())), shipped)).max() < 0.5
    assert np.abs(np.subtract(written["clip_rows"], calibration.CLIP_ROWS)).mean() < 3
    fit = written["confidence"]
    assert list(fit) == list(calibration.CONFIDENCE)
    assert min(fit["log_probability"], fit["attention"]) > 0, "a true word is likelier, and better attended"
