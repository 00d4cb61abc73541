"""What only a GPU does: replays, their memory, the tensor cores' precision, and determinism."""

import copy
import gc
import re

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import workbench as wb
from tests.conftest import GPU
from tests.helpers import assert_near
from tests.models.training.common import ROUNDS, Small, Twice, loss_of
from workbench.bench import adversarial, bigvgan
from workbench.bench.adversarial import Step
from workbench.graph.cuda_graphs import GraphPool
from workbench.graph.ir import tensors_in
from workbench.graph.training import captures

pytestmark = pytest.mark.skipif(not GPU, reason="needs a GPU")


def step_of(autocast=None, kinds=("period", "resolution", "scale")):
    models = [adversarial.with_weight_norm(bigvgan.vocoder("tiny")), *adversarial.discriminators(kinds, 2)]
    for model in models[1:]:
        model.parts = model.parts[:1]
    x, audio = torch.randn(2, 100, 16, device="cuda"), torch.randn(2, 1, 4096, device="cuda") / 4
    return Step([each.cuda() for each in models], x, audio, autocast)


def test_both_passes_are_replayed_and_random_lengths_are_not_captured(monkeypatch):
    replays, replay = [], captures.Capture.replay
    monkeypatch.setattr(captures.Capture, "replay", lambda *args: replays.append(0) or replay(*args))
    wb.accelerate(model := Small().cuda())
    for length in [5, 6, 7, 5, 8, 9, 6, 5, 10, 11]:
        loss_of(model(torch.randn(2, 2, length, device="cuda"))).backward()
    assert not replays
    for _ in range(ROUNDS["cuda"]):
        replays.clear()
        loss_of(model(torch.randn(2, 2, 20, device="cuda"))).backward()
    assert len(replays) == 2


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["TF32", "bfloat16"])
def test_the_gradients_are_as_near_to_float64_as_eagers(autocast, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    stock = step_of(autocast)
    ours, wide = (
        Step(stock.models, stock.x.to(dtype), stock.audio.to(dtype), None) for dtype in (torch.float32, torch.float64)
    )
    for step, dtype in ((stock, torch.float32), (ours, torch.float32), (wide, torch.float64)):
        for model in step.models:
            model.to(dtype)
    for model in ours.models:
        wb.accelerate(model)

    def gradients(step, casting, seed):
        """A linear loss, since the sign in an L1 loss turns rounding into noise."""
        with torch.autocast("cuda", casting, casting is not None):
            generated = step.models[0](step.x)
            maps = [model(step.audio, generated) for model in step.models[1:]]
        weights = [each for model in step.models for each in model.parameters()]
        draws = torch.Generator("cuda").manual_seed(seed)
        slopes = [torch.randn(each.shape, generator=draws, device="cuda") for each in tensors_in(maps)]
        return torch.autograd.grad(sum((a * b).sum() for a, b in zip(tensors_in(maps), slopes, strict=True)), weights)

    # A few numbers may be rounded luckily, so each round has other weights, and a block's like parameters are pooled.
    names = [f"{at}.{name}" for at, model in enumerate(stock.models) for name, _ in model.named_parameters()]
    kinds, squares = [re.sub(r"(activations|convs\d)\.\d", r"\1", name) for name in names], 0
    for seed in range(40):
        x, audio = torch.randn_like(stock.x), torch.randn_like(stock.audio) / 4
        for step in (stock, ours, wide):
            step.x.copy_(x), step.audio.copy_(audio)
            torch._foreach_mul_([each.data for model in step.models for each in model.parameters()], 1.0013)
        exact = gradients(wide, None, seed)
        errors = [
            torch._foreach_norm(torch._foreach_sub(exact, gradients(step, autocast, seed))) for step in (stock, ours)
        ]
        squares = squares + torch.stack(list(map(torch.stack, errors))).square().cpu()
    pooled = {kind: squares[:, [each == kind for each in kinds]].sum(1).sqrt() for kind in kinds}
    assert not [
        (kind, round(float(ours / eager), 2)) for kind, (eager, ours) in pooled.items() if not ours <= 1.5 * eager
    ]


def test_one_seed_gives_the_same_bits_in_deterministic_mode(python):
    script = """
        import hashlib, torch, workbench as wb
        from tests.models.training.common import loss_of
        from workbench.bench import adversarial, bigvgan

        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        generator = adversarial.with_weight_norm(bigvgan.vocoder("tiny"))
        model = torch.nn.Sequential(generator, adversarial.Scale(0, 16)).cuda()
        patch, optimiser = wb.accelerate(model), torch.optim.AdamW(model.parameters())
        for _ in range(7):
            optimiser.zero_grad()
            loss_of(model(torch.randn(2, 100, 8, device="cuda"))).backward()
            optimiser.step()
        assert "in training: fused" in repr(patch)
        weights = torch.cat([each.detach().flatten() for each in model.parameters()])
        print(hashlib.sha256(weights.cpu().numpy()).hexdigest())
    """
    first, second = (python(script, CUBLAS_WORKSPACE_CONFIG=":4096:8") for _ in range(2))
    assert first == second


def test_memory_stays_level_and_is_freed_by_undo():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model, x = (
        nn.Sequential(nn.Conv1d(32, 32, 3), nn.ReLU(), nn.Conv1d(32, 32, 3)).cuda(),
        torch.randn(8, 32, 1 << 17, device="cuda"),
    )
    before, patch, levels = reserved(), wb.accelerate(model), []
    for _ in range(12):
        model(x).sum().backward()
        levels.append(reserved())
    assert levels[-1] == levels[6] > before + x.nbytes
    patch.undo()
    assert reserved() < before + x.nbytes / 2


@pytest.mark.parametrize("norm", [weight_norm, spectral_norm])
def test_a_whole_step_in_the_users_own_cuda_graph(norm):
    """The three calls of the inner model are branches, which run in streams of their own."""
    stock = copy.deepcopy(model := Twice(Small(norm), 3).cuda())
    wb.accelerate(model)
    x, graph, stream = torch.randn(2, 2, 9, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            loss_of(model(x)).backward()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss_of(model(x)).backward()
    for _ in range(3):
        stock.load_state_dict(model.state_dict()), stock.zero_grad(), x.normal_()
        graph.replay()
        loss_of(stock(x)).backward()
        for found, expected in zip(model.parameters(), stock.parameters(), strict=True):
            assert_near(found.grad, expected.grad, 1e-4)


def test_only_one_of_the_users_streams_is_forked(monkeypatch):
    stock = copy.deepcopy(models := nn.ModuleList(Twice(Small()) for _ in range(2)).cuda())
    forks, forking, _ = [], GraphPool.forking, [wb.accelerate(model) for model in models]
    monkeypatch.setattr(GraphPool, "forking", lambda pool: forks.append(torch.cuda.current_stream()) or forking(pool))
    x, graph, streams = torch.randn(2, 2, 9, device="cuda"), torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in "ab"]

    def step():
        models.zero_grad()
        streams[1].wait_stream(streams[0])
        for model, stream in zip(models, streams, strict=True):
            with torch.cuda.stream(stream):
                loss_of(model(x)).backward()
        streams[0].wait_stream(streams[1])

    torch.cuda.synchronize()
    step()
    with torch.cuda.graph(graph, stream=streams[0]):
        step()
    graph.replay()
    assert forks == [streams[0]] * 2
    for model in stock:
        loss_of(model(x)).backward()
    for found, expected in zip(models.parameters(), stock.parameters(), strict=True):
        assert_near(found.grad, expected.grad, 1e-4)
