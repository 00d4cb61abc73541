"""Under the simulated ZLUDA: what fails without each workaround, and real models with all of them."""

import copy
import io
import warnings

import pytest
import torch
import whisper
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import workbench as wb
from tests import zoo
from tests.conftest import GPU
from tests.helpers import assert_near, inputs, need, needs_torchscript
from tests.speech import SAMPLES
from workbench.compat import probes

pytestmark = pytest.mark.filterwarnings("ignore:workbench. too late", "ignore:ComplexHalf", "ignore:`torch.jit")


def applied(*skip):
    return wb.compat.apply("zluda", skip=skip, quiet=True)


def attend(dtype=torch.float32):
    x = torch.randn(1, 2, 64, 64, dtype=dtype, device="cuda")
    return functional.scaled_dot_product_attention(x, x, x)


def attend_with(backend):
    with sdpa_kernel(backend, set_priority=True):
        return attend(torch.float16)


def switch_cudnn_on():
    torch.backends.cudnn.enabled = True
    return functional.conv1d(torch.ones(1, 4, 9, device="cuda"), torch.ones(4, 4, 3, device="cuda"))


def script_twice():
    gate, x = probes.scripted_gate(), torch.ones(9, device="cuda")
    return gate(x, x), gate(x, x)


NEEDS = {
    "cublaslt_off": (lambda: torch.nn.Linear(8, 8).cuda()(torch.ones(4, 8).cuda()), "CUBLAS_STATUS_NOT_SUPPORTED"),
    "cudnn_off": (lambda: torch.nn.Conv1d(4, 4, 3).cuda()(torch.ones(1, 4, 9).cuda()), "CUDNN_STATUS_INTERNAL_ERROR"),
    "flash_attention_off": (lambda: attend(torch.float16), "FlashAttention requires building with sm version"),
    "efficient_attention_off": (attend, "is for sm80-sm100, but was built for sm37"),
    "cudnn_attention_off": (lambda: attend_with(SDPBackend.CUDNN_ATTENTION), "CUDNN_STATUS_INTERNAL_ERROR"),
    "math_attention_on": (lambda: attend_with(SDPBackend.FLASH_ATTENTION), "No (available kernel|viable backend)"),
    "hold_switches": (switch_cudnn_on, "CUDNN_STATUS_INTERNAL_ERROR"),
    "fft_on_cpu": (lambda: torch.fft.rfft(torch.ones(8, device="cuda")), "CUFFT_NOT_SUPPORTED"),
    "topk_on_cpu": (lambda: torch.ones(8, device="cuda").topk(2), "operation not supported"),
    "script_fusion_off": (script_twice, "failed in the TorchScript interpreter"),
}


@pytest.mark.parametrize("name", NEEDS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_something_fails_without_each_workaround_and_works_with_it(name):
    work, message = NEEDS[name]
    with wb.compat.simulate_zluda(), applied(name), pytest.raises(RuntimeError, match=message):
        work()
    with wb.compat.simulate_zluda(), applied():
        work()


@pytest.mark.usefixtures("zluda")
def test_the_simulation_yields_to_pytorchs_own_flags_and_not_to_ours(monkeypatch):
    assert "[ZLUDA]" in torch.cuda.get_device_name(0)
    monkeypatch.setenv("DISABLE_ADDMM_CUDA_LT", "1")
    NEEDS["cublaslt_off"][0]()
    with torch.backends.cudnn.flags(enabled=False):
        NEEDS["cudnn_off"][0]()
    attend_with(SDPBackend.MATH)
    torch.fft.rfft(torch.ones(8)), torch.ones(8).topk(2)  # the CPU is sound


@pytest.mark.usefixtures("zluda")
def test_cublaslt_off_after_the_first_product_is_too_late_and_says_so(capsys):
    work, message = NEEDS["cublaslt_off"]
    with pytest.raises(RuntimeError, match=message):
        work()
    with wb.compat.apply("zluda") as patch, pytest.raises(RuntimeError, match=message):
        work()
    assert "first product with a bias" in patch.late["cublaslt_off"]
    assert "restart" in patch.lasting["cublaslt_off"]
    said, undone = capsys.readouterr().err.split("undone")
    assert "TOO LATE? cublaslt_off" in said
    assert "cublaslt_off" in undone
    with pytest.warns(RuntimeWarning, match="too late for cublaslt_off"), applied():
        pass


def test_a_simulation_cannot_be_nested_or_hide_workarounds():
    with wb.compat.simulate_zluda(), pytest.raises(RuntimeError, match="a simulation is running"):
        wb.compat.simulate_zluda()
    with applied(), pytest.raises(RuntimeError, match="workarounds are in force"):
        wb.compat.simulate_zluda()
    assert torch.cuda.is_available() == GPU


def hann(x):
    return torch.hann_window(64, device=x.device, dtype=x.dtype)


def with_out(x):
    out = torch.empty(0, dtype=torch.complex64, device=x.device)
    assert torch.fft.rfft(x, out=out) is out
    return out


def top_with_out(x):
    out = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
    torch.topk(x, 3, out=out)
    return torch.cat(out)


FORMS = {
    "positional n_fft": lambda x: torch.stft(x, 64, window=hann(x), return_complex=True),
    "all positional": lambda x: torch.stft(x, 64, 16, 64, hann(x), False, "constant", True, False, True),
    "all by name": lambda x: torch.stft(input=x, n_fft=64, window=hann(x), return_complex=True),
    "no window": lambda x: torch.stft(x, 64, return_complex=True),
    "method": lambda x: x.stft(64, window=hann(x), return_complex=True),
    "complex input": lambda x: torch.stft(x * 1j, 64, window=hann(x)),
    "istft": lambda x: torch.istft(x.stft(64, window=hann(x), return_complex=True), 64, window=hann(x), length=200),
    "istft method": lambda x: x.stft(64, return_complex=True).istft(64),
    "out": with_out,
    "strided": lambda x: torch.fft.rfft(x.T[::3], n=31, dim=0, norm="ortho"),
    "conjugate view": lambda x: torch.fft.ifft((x * 1j).conj()),
    "float64": lambda x: torch.fft.irfft(x.double()),
    **{name: getattr(torch.fft, name) for name in ("fft", "ifft", "hfft", "ihfft", "fft2", "irfft2", "rfftn")},
    "topk": lambda x: torch.cat(torch.topk(x, 3, dim=1, largest=False)),
    "topk method": lambda x: x.topk(k=3).indices,
    "topk out": top_with_out,
    "whisper": lambda x: whisper.log_mel_spectrogram(x[0]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("zluda")
def test_every_call_form_fails_and_then_gives_the_cpus_result_on_the_inputs_device(mode):
    x = torch.randn(3, 257)
    with mode():
        for form in FORMS.values():
            with pytest.raises(RuntimeError, match=r"CUFFT_NOT_SUPPORTED|not supported"):
                form(x.cuda())
        with applied():
            for name, form in FORMS.items():
                found = form(x.cuda())
                assert found.device == torch.device("cuda:0"), name
                torch.testing.assert_close(found.cpu(), form(x), atol=1e-4, rtol=1e-4, msg=name)


@pytest.mark.usefixtures("zluda")
def test_gradients_pass_through_the_cpu():
    def gradient(x):
        x = x.clone().requires_grad_()
        (FORMS["istft"](x).square().sum() + FORMS["method"](x).abs().topk(2).values.sum()).backward()
        assert x.grad.device == x.device
        return x.grad

    x = torch.randn(2, 257)
    with applied():
        assert_near(gradient(x.cuda()), gradient(x.double()), 1e-5)


@pytest.mark.usefixtures("zluda")
def test_half_precision_is_widened_for_the_cpu():
    x = torch.randn(2, 64).half()
    with applied():  # on a pretended card, torch.fft refuses float16 before it reaches a kernel
        spectrum = torch.fft.rfft(x.cuda()) if GPU else torch.ops.aten._fft_r2c(x.cuda(), [1], 0, True)
        back = torch.fft.irfft(spectrum) if GPU else torch.ops.aten._fft_c2r(spectrum, [1], 2, 64)
        top = x.cuda().bfloat16().topk(3).values
    assert (spectrum.dtype, back.dtype, spectrum.is_cuda) == (torch.complex32, torch.float16, True)
    assert_near(torch.view_as_real(spectrum), torch.view_as_real(torch.fft.rfft(x.double())), 1e-3)
    assert_near(back, x, 1e-3)
    assert torch.equal(top.cpu(), x.bfloat16().sort(descending=True).values[:, :3])


@pytest.mark.usefixtures("zluda")
def test_training_with_a_spectral_loss_follows_the_cpu():
    def train(device):
        torch.manual_seed(0)
        model, x = torch.nn.Conv1d(1, 1, 5).to(device), torch.randn(2, 1, 260).to(device)
        optimiser = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            FORMS["method"](model(x)[:, 0]).abs().mean().backward()
            optimiser.step()
        return model.weight

    with applied():
        assert_near(train("cuda"), train("cpu"), 1e-4)


class Gate(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x) * torch.sigmoid(x + 1)


@needs_torchscript
@pytest.mark.usefixtures("zluda")
def test_a_scripted_module_runs_and_is_copied_and_saved():
    x = torch.randn(99)
    with applied():
        module = torch.jit.script(Gate())
        torch.jit.save(module, file := io.BytesIO())
        for each in (module, copy.deepcopy(module), torch.jit.load(io.BytesIO(file.getvalue()))):
            assert isinstance(each, torch.jit.ScriptModule)
            assert_near([each(x.cuda()) for _ in range(3)][-1], Gate()(x), 1e-6)
            assert "TensorExprGroup" not in str(torch.jit.last_executed_optimized_graph())
    with pytest.raises(RuntimeError, match="TorchScript interpreter"):
        module(x.cuda())


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_real_whisper_fails_and_then_transcribes_as_on_the_cpu(tiny):
    options = {"language": "en", "beam_size": 2, "fp16": False}

    def hear(model):
        mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(SAMPLES), device=model.device)
        result = model.decode(mel, **options)
        return result, [(word.start, word.end) for word in wb.align(model, SAMPLES, result.text, language="en").words]

    model = copy.deepcopy(tiny).cpu()
    expected, times = hear(model)
    with wb.compat.simulate_zluda():
        model.encoder.cuda(), model.decoder.cuda()
        assert model.device.type == "cuda"
        with pytest.raises(RuntimeError, match="CUFFT_NOT_SUPPORTED"):
            hear(model)
        with pytest.raises(RuntimeError, match="CUDNN_STATUS_INTERNAL_ERROR"):
            model.transcribe(SAMPLES, **options)
        with applied():
            found, found_times = hear(model)
    assert "Dashwood" in found.text
    assert found.tokens == expected.tokens
    assert found.avg_logprob == pytest.approx(expected.avg_logprob, abs=1e-4)
    assert (torch.tensor(found_times) - torch.tensor(times)).abs().max() < 0.011


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::RuntimeWarning")
@pytest.mark.usefixtures("zluda")
@torch.no_grad()
def test_a_vocoder_fails_and_then_sounds_as_on_the_cpu_accelerated_or_not():
    model, mel = zoo.bigvgan()
    expected = zoo.randomised(model)(mel)
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_INTERNAL_ERROR"):
        model.cuda()(mel.cuda())
    with applied():
        assert_near(model(mel.cuda()), expected, 1e-5)
        with wb.accelerate(model) as patch:
            assert patch.changed
            assert_near(model(mel.cuda()), expected, 1e-5)


@pytest.mark.parametrize("fault", ["missing", "cannot build", "cannot launch"])
@pytest.mark.usefixtures("zluda")
def test_without_a_working_triton_our_kernels_say_why_once_and_stay_right(fault, monkeypatch):
    from workbench import runtime

    def refuse(*arguments):
        raise runtime.BackendError(f"Triton {fault}")

    if fault == "missing":
        real = runtime.import_problem
        monkeypatch.setattr(
            runtime, "import_problem", lambda name: "Triton missing" if name == "triton" else real(name)
        )
    else:
        if runtime.import_problem("triton"):
            pytest.skip("Triton is not installed")
        launch = need("workbench.kernels._common.launch")
        monkeypatch.setattr(launch.Launch, "bind", refuse if fault == "cannot build" else lambda self: refuse)
        monkeypatch.setattr(launch, "warp_size", lambda device: 32)
    x, alpha, beta = inputs((2, 3, 50))
    kernels = (
        lambda x, *rest: wb.snake(x, *rest, log_scale=True),
        lambda x, *rest: wb.alias_free_snake(x, *rest, log_scale=True),
        lambda x, *rest: wb.median_filter(x, 5),
        lambda x, *rest: wb.dtw(x[0]),
    )
    with applied(), warnings.catch_warnings(record=True, action="always") as said:
        for kernel in kernels * 2:
            found = kernel(x.cuda(), alpha.cuda(), beta.cuda())
            assert found.is_cuda
            assert_near(found, kernel(x.double(), alpha, beta), 1e-5)
    reasons = [str(warning.message) for warning in said if "Triton" in str(warning.message)]
    assert reasons == [
        f"workbench: using plain PyTorch on cuda:0: Triton {fault}",
        f"workbench: dtw of cuda:0 tensors runs on the CPU: Triton {fault}",
    ]
