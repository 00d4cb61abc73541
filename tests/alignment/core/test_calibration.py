import itertools
import json
import runpy

import numpy as np
import pytest
import torch

import workbench as wb
from tests.conftest import ROOT
from tests.helpers import need
from workbench.alignment.core import calibration, forward_backward, heads


@pytest.mark.matrix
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
    assert (written["spoken"].keys(), written["exact"].keys()) == (calibration.SPOKEN.keys(), calibration.EXACT.keys())
    assert written["spoken"]["attention"] + written["spoken"]["nearby_attention"] > 0, "a true word is better attended"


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
