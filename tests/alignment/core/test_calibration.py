import itertools
import json
import runpy

import numpy as np
import torch

import workbench as wb
from tests.conftest import ROOT
from tests.helpers import need
from workbench.alignment.core import calibration, forward_backward, heads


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
    moved = np.abs(np.subtract(np.transpose(list(written["weights"].values())), shipped))
    assert 0 < moved[:, :6].max() < 0.1, "the scores of a step"
    assert 0 < moved[:, 6:].max() < 0.3, "penalties and bonuses, whose learning rate is five times as large"
    assert np.abs(np.subtract(written["clip_rows"], calibration.CLIP_ROWS)).mean() < 3
    assert (written["spoken"].keys(), written["exact"].keys()) == (calibration.SPOKEN.keys(), calibration.EXACT.keys())
    for fit, feature in itertools.product([written["spoken"], calibration.SPOKEN], ["attention", "log_probability"]):
        assert sum(fit[name] for name in fit if name.endswith(feature)) > 0, "a true word has more of each"


def test_the_gradient_of_the_log_partition_against_a_sum_over_every_path():
    log_partition = runpy.run_path(str(ROOT / "scripts/calibrate.py"))["log_partition"]
    inputs = score, bonus, penalties = [torch.randn(*shape, requires_grad=True) for shape in ((3, 6), (4, 7), (3, 2))]
    totals = []
    for inner in itertools.combinations_with_replacement(range(7), 2):
        at = [0, *inner, 6]
        rows = sum(score[r, at[r] : at[r + 1]].sum() - penalties[r, int(at[r] == at[r + 1])] for r in range(3))
        totals.append(rows + bonus[range(4), at].sum())
    found = log_partition(forward_backward.make_lattice(*inputs, torch.tensor([0, 2, 5])))
    expected = torch.stack(totals).logsumexp(0)
    torch.testing.assert_close(found.float(), expected)
    torch.testing.assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs))
