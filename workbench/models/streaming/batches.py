"""Runs an accelerated model on padded batches, in which our kernels mask each row at its own length."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import runtime
from ...graph import ops
from ...graph.engine import Engine, WeightNorms
from ...graph.generators import PrivateDraws
from ...graph.ir import Graph, GuardFailure, Node, copy_of, meta, tensors_in
from ...graph.passes import optimise
from ...graph.passes.masks import LengthTable, mask_padding
from ...graph.passes.outlining import whole
from ...graph.program import interpret
from ...graph.streaming.shapes import BATCH
from ...kernels._common import cdiv
from ...reasons import Declined, Reason, decline, warn_of
from .plan import Plan

Length = tuple[int, int]  # a signal's time steps for each frame of the input, and those that it has besides


def batches(lengths: dict[int, int], max_frames: int, max_padding: float) -> Iterator[list[int]]:
    """Yield batches of the clips' indices, the longest first, in which no clip is padded by more than `max_padding`."""
    batch: list[int] = []
    for index in sorted(lengths, key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0]] if batch else 0
        if longest > max_padding * lengths[index] or (len(batch) + 1) * longest > max_frames:
            yield batch
            batch = []
        batch.append(index)
    yield from [batch] * bool(batch)


def padded(clips: Sequence[Tensor], length: int) -> Tensor:
    """Return the clips as a batch, padded to `length`. `pad_sequence` would launch a copy for each."""
    gaps = [length - clip.shape[-1] for clip in clips]
    zeros = clips[0].new_zeros(*clips[0].shape[:-1], sum(gaps)).split(gaps, -1)
    joined = torch.cat([*itertools.chain(*zip(clips, zeros, strict=True))], -1)
    return joined.unflatten(-1, (len(clips), length)).movedim(-2, 0).contiguous()


def rounded_up(size: int) -> int:
    """Return the least of 1, 2, 3, 4, 6, 8, 12, 16, … that holds `size`."""
    step = 1 << max(size.bit_length() - 2, 0)
    return cdiv(size, step) * step


def rows_of(y: Tensor, count: int) -> tuple[Tensor, ...]:
    """Split the result for a batch of `count` clips into the result for each."""
    if count == 1 and (y.ndim == 1 or len(y) > 1):  # the model squeezes a batch of one
        return (y,)
    if len(y) != count:
        raise ValueError(f"the model returns shape {list(y.shape)} for a batch of {count}")
    return (y if y.ndim > 1 else y[:, None]).unbind()  # 1-D means one sample per clip


def _check_maskable(plan: Plan) -> None:
    """Decline if anything but a framewise operation on floats would read the arbitrary values beyond a row's end."""
    if plan.backend() != "triton":
        raise decline("masks_need_triton")
    if plan.field.period > 1:
        raise decline("downsamples")
    analysis, after_kernel = plan.analysis, set[Node]()
    for node, rule in analysis.rules.items():
        is_kernel = rule.kind == "convolution" or node.target is ops.call_activation
        if rule.kind == "shift" and rule.details.right > 0:
            raise decline("pads_end", layer=meta(node).layer)
        if not is_kernel and rule.kind not in ("input", "framewise", "reshape", "shift", "noise"):
            raise decline("not_masked", layer=meta(node).layer)
        if is_kernel or not after_kernel.isdisjoint(rule.sources):
            after_kernel.add(node)
            if any(
                not (each.is_floating_point() or each.is_complex()) for each in tensors_in(analysis.shapes.value(node))
            ):
                raise decline("makes_integers", layer=meta(node).layer)  # which might be used as an index


def _lengths_in(graph: Graph, plan: Plan) -> dict[Node, Length]:
    """Return the length of each signal in a fused graph, from two runs."""
    frames, runs = plan.analysis.shapes.periods, [dict[Node, int]() for _ in range(2)]
    for more, run in enumerate(runs):

        def visit(node: Node, values: dict[Node, object], run: dict[Node, int] = run) -> None:
            if node.target is ops.convolve and values[node.args[1]].library:  # type: ignore[attr-defined]
                raise decline("cudnn_convolutions")
            if meta(node).operation in ("conv1d", "conv_transpose1d") and not meta(node).static:
                raise decline("not_masked", layer=meta(node).layer)
            if (found := tensors_in(values[node])) and found[0].ndim:
                run[node] = found[0].shape[-1]

        with PrivateDraws():
            interpret(whole(graph), [plan.frames.make(BATCH, frames + more)], visit)
    return {node: (rate, size - rate * frames) for node, size in runs[0].items() if (rate := runs[1][node] - size)}


class _Masked(NamedTuple):
    engine: Engine
    table: LengthTable
    lengths: set[Length]
    output: Length


def _build(plan: Plan) -> _Masked:
    _check_maskable(plan)
    graph = optimise(copy_of(plan.analysis.graph), plan.device, "triton", plan.options.config)
    lengths = _lengths_in(graph, plan)
    table, norms = mask_padding(graph, lengths), WeightNorms(part for root in plan.roots for part in root.modules())
    # A compiled fusion group could not be checked on a masked batch, whose padding is arbitrary.
    engine = Engine(graph, plan.device, frozen=plan.options.frozen, fuses=False, on_new_weights=norms.update)
    return _Masked(engine, table, set(lengths.values()), lengths[graph.outputs[0]])


def _engine_for(plan: Plan) -> _Masked | None:
    """Return None for a stock model, or with a warning for one that cannot be masked."""
    if plan.options and "masked" not in plan.engines:
        plan.engines["masked"], instead = None, "run_batched computes the end of each clip twice"
        try:
            with torch.inference_mode(False), torch.no_grad():
                plan.engines["masked"] = _build(plan)
        except Declined as declined:
            warn_of(declined.reason._replace(layer=declined.reason.layer.split(".", 2)[-1]), instead)
        except runtime.BackendError as error:
            warn_of(Reason("no_backend", (str(error),)), instead)
        except GuardFailure:
            warn_of(Reason("branches_on_length"), instead)
    return plan.engines.get("masked")


def run_masked(plan: Plan, clips: dict[int, Tensor], max_frames: int) -> dict[int, Tensor]:
    """Return the results of the clips that can run in masked batches, by their indices."""
    results, lengths = dict[int, Tensor](), {index: clip.shape[-1] for index, clip in clips.items()}
    if masked := _engine_for(plan):
        # Our kernels skip the padding, and PyTorch's operations between them do not.
        for batch in batches(lengths, 2 * max_frames, max_padding=8):
            # A small batch would be bound by its launches. So it takes one of a few shapes, which CUDA graphs replay.
            count, length = rounded_up(len(batch)), int(min(rounded_up(lengths[batch[0]]), plan.longest))
            if count * length > max_frames:
                count, length = len(batch), lengths[batch[0]]
            rows = [clips[index] for index in batch]
            rows += [rows[-1][..., : plan.field.min_periods]] * (count - len(batch))
            sizes = [{each: each[0] * row.shape[-1] + each[1] for each in masked.lengths} for row in rows]
            try:
                (y,) = masked.engine(
                    [padded(rows, length), masked.table.fill(sizes).to(plan.device, non_blocking=True)]
                )
            except GuardFailure:  # the model takes another branch at this size
                continue
            for index, row, size in zip(batch, rows_of(y, count), sizes, strict=False):
                results[index] = row[..., : size[masked.output]].clone()
    return results
