"""The backward pass in plain PyTorch: the adjoint of each stage of the forward one, last stage first."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import EPSILON, downsample_padding, upsample, upsample_padding
from ..variant import Variant


def _fold(padded: Tensor, left: int, right: int) -> Tensor:
    """Apply the adjoint of replicate padding: each edge sample also receives the gradients of its copies."""
    inner = padded[..., left : padded.shape[-1] - right].clone()
    inner[..., 0] += padded[..., :left].sum(-1)
    inner[..., -1] += padded[..., padded.shape[-1] - right :].sum(-1)
    return inner


def gradients(x: Tensor, grad: Tensor, parameters: tuple[Tensor, ...], variant: Variant) -> tuple[Tensor, Tensor]:
    """Return the gradient of x [B, C, T], and those of α and β as [2, C]."""
    if x.numel() == 0:
        return x.new_empty(x.shape), x.new_zeros((2, x.shape[1]), dtype=torch.float32)
    (log_scale, ratio, causal), channels, grad, u = variant, x.shape[1], grad.float(), x.float().resolve_neg()
    alpha, beta, *filters = (parameter.float().reshape(-1, 1) for parameter in parameters)
    if log_scale:
        alpha, beta = alpha.exp(), beta.exp()
    with torch.autocast(x.device.type, enabled=False):
        if filters:
            up, down = (taps.view(1, 1, -1).expand(channels, 1, -1) for taps in filters)
            u = upsample(u, filters[0], ratio, causal)
            grad = F.conv_transpose1d(grad, down, stride=ratio, output_padding=ratio - 1, groups=channels)
            grad = _fold(grad, *downsample_padding(down.shape[2], causal))
        gain = 1 / (beta + EPSILON)
        h_sin_2au = grad * gain * torch.sin(2 * alpha * u)
        sums = torch.stack([(h_sin_2au * u).sum((0, 2)), -(grad * (gain * torch.sin(alpha * u)).square()).sum((0, 2))])
        grad = grad + alpha * h_sin_2au
        if filters:
            left, right, cropped = upsample_padding(up.shape[2], ratio, causal)
            uncropped = F.pad(grad, (cropped, ratio * (left + right - 1) + up.shape[2] - cropped))
            grad = _fold(F.conv1d(uncropped, ratio * up, stride=ratio, groups=channels), left, right)
    return grad.to(x.dtype).contiguous(), sums * torch.cat([alpha, beta], 1).T if log_scale else sums
