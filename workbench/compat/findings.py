"""The result of a probe, and the remedy for each kind of failure."""

from collections.abc import Collection
from typing import NamedTuple

PROBLEMS = ("failed", "wrong", "crashed", "timed out")  # the other statuses are "ok", "skipped" and "fallback"
START, DEVICES = "import torch", "list the devices"  # the steps before any probe
KERNELS = ("snake", "alias_free_snake", "median_filter", "dtw", "linear")  # the probes that are our own kernels
NO_ATTENTION = "No available kernel: this one is held off, and sdpa_kernel has turned math attention off"
ONLY_THIS_KERNEL = (
    "; Triton runs other kernels"  # appended to the detail when one kernel fails, and not the whole back end
)

_ATTENTION = ["math_attention_on", "hold_switches"]
_WORKAROUNDS_FOR = {
    ("zluda", "product with bias"): ["cublaslt_off"],
    ("zluda", "convolution"): ["cudnn_off"],
    ("zluda", "alias_free_snake"): ["cudnn_off"],
    ("zluda", "FFT"): ["fft_on_cpu"],
    ("zluda", "STFT"): ["fft_on_cpu"],
    ("zluda", "top-k"): ["topk_on_cpu"],
    ("zluda", "TorchScript"): ["script_fusion_off"],
    ("zluda", "torch.compile"): ["compile_errors_off"],
    ("zluda", "flash attention"): ["flash_attention_off", *_ATTENTION],
    ("zluda", "efficient attention"): ["efficient_attention_off", *_ATTENTION],
    ("zluda", "cuDNN attention"): ["cudnn_attention_off", *_ATTENTION],
    ("rocm", "arithmetic"): ["gfx_override"],
    ("rocm", "convolution"): ["cudnn_off"],
    **{("mps", probe): ["mps_fallback"] for probe in ("convolution", "FFT", "STFT", "top-k")},
}
_ADVICE = {
    START: "Install torch 2.7 or later into this Python, in the build for your GPU.",
    DEVICES: "Fix the GPU's driver, or set CUDA_VISIBLE_DEVICES=-1 to work on the CPU.",
    "torch.compile": "It needs a C++ compiler, and Triton on a GPU. TORCH_COMPILE_DISABLE=1 runs the code uncompiled.",
    "Triton": "Uninstall this Triton or install the build for your torch; our kernels then run in plain PyTorch.",
    "flash attention": "Call torch.backends.cuda.enable_flash_sdp(False).",
    "efficient attention": "Call torch.backends.cuda.enable_mem_efficient_sdp(False).",
    "cuDNN attention": "Call torch.backends.cuda.enable_cudnn_sdp(False).",
    "TorchScript": "Set PYTORCH_JIT=0.",
    "torch.distributed": (
        "Our kernels do not need it. If a package fails with \"module 'torch.distributed' has no attribute\", install "
        "a torch that has it (ROCm's for Linux or WSL does), or guard that line with torch.distributed.is_available()."
    ),
}
# Some of ZLUDA's launchers inject only its driver. Torch then loads NVIDIA's own libraries, which fail on a Radeon.
_CUBLAS = ("cuBLAS", r"cublas.dll over torch\lib\cublas64_11.dll")
_CUFFT = ("cuFFT", r"cufft.dll over torch\lib\cufft64_10.dll")
_ZLUDA_LIBRARIES = {
    **dict.fromkeys(["arithmetic", "product with bias", "convolution", "math attention"], _CUBLAS),
    **dict.fromkeys(["FFT", "STFT"], _CUFFT),
}


class Finding(NamedTuple):
    device: str
    probe: str
    status: str
    detail: str = ""
    remedy: str = ""
    backend: str | None = None  # the back end that gave the result, if the probe is one of our kernels

    @property
    def colour(self) -> str:
        return {"ok": "#1b7f3b", "fallback": "#a66300", "skipped": "#6b6b6b"}.get(self.status, "#c62828")


def _remedy(finding: Finding, platform: str, applied: Collection[str]) -> str:
    on_cpu = finding.device == "cpu"
    if finding.status == "fallback" and finding.device == "mps":
        return "None: the results are right, with no speed-up."
    if finding.status == "fallback" and finding.detail.endswith(ONLY_THIS_KERNEL):
        return "The results are right. Report this with `workbench doctor --json`; another Triton may build it."
    if finding.status == "fallback":
        needs = "a Numba that suits your NumPy" if on_cpu else "a Triton that suits your torch, and a C compiler"
        return f"The results are right. For the speed-up, install {needs}."
    if finding.status not in PROBLEMS:
        return finding.remedy
    slow = "If it was only compiling, allow more with --timeout. Else: " if finding.status == "timed out" else ""
    missing = [name for name in _WORKAROUNDS_FOR.get((platform, finding.probe), ()) if name not in applied]
    remedies = []
    if finding.detail == NO_ATTENTION:
        return "Apply math_attention_on too, or leave out hold_switches."
    if missing and not on_cpu:
        remedies.append(f'Apply {" and ".join(missing)}, with wb.compat.apply("{platform}") or `workbench run`.')
    if platform == "zluda" and not on_cpu and finding.probe in _ZLUDA_LIBRARIES:
        library, copy = _ZLUDA_LIBRARIES[finding.probe]
        if not missing or library == "cuFFT":  # ZLUDA's own cuFFT is faster than the workaround
            remedies.append(
                f"Torch may have loaded NVIDIA's {library}, as SD.Next's ZLUDA launcher injects none: "
                f"keep a backup, and copy ZLUDA's {copy}."
            )
    if remedies:
        return slow + " ".join(remedies)
    if finding.probe in KERNELS:
        return f'{slow}Pass backend="torch", and report this with `workbench doctor --json`.'
    last = "Reinstall torch." if on_cpu else "Check that the driver suits this torch, or run the model on the CPU."
    return slow + _ADVICE.get(finding.probe, last)


def with_remedy(finding: Finding, platform: str, applied: Collection[str]) -> Finding:
    return finding._replace(remedy=_remedy(finding, platform, applied))
