"""Why a fast path was declined. A reason is a value with a code, and one table turns each code into a sentence.

A fast path declines with `raise decline(code, ...)`. Its caller catches `Declined`, and runs the model's own code.
`print(patch)`, `profile`, the warnings and docs/reasons.md all take their wording from the table.
"""

from typing import NamedTuple

from . import runtime

_MOVE_OUT = "do that outside the call to have it traced"
_MOVE_IN = "move that code into a submodule with no convolution to have the rest traced"
_CALL_SNAKE = "it runs its own code; if it is a Snake, call wb.snake or wb.alias_free_snake in its forward"
_ONLY_BLOCKS = "in training, only the blocks beside it run from graphs"
_AGAIN = "since accelerate(); call that again"
_LAST_CALL = "it ran layer by layer in its last call"

# In a sentence, {layer} is the path of a submodule or "it", and each {} is a detail.
SENTENCES = {
    "Any model": {
        "bypassed": "its fast path does not serve this kind of call",
        "nothing_found": "it holds no Snake module and no whole Whisper, and {}",
        "hook": "{layer} has a hook or a replaced forward; remove that",
        "offloaded": "{layer} has a hook or a replaced forward; load the model on one device, with no offloading",
        "global_hook": "there is a hook on all modules; remove it to have them accelerated",
        "private_api": "torch {} has changed a private API that this needs ({})",
        "keeps_changing": "{} changes before every call; pass what varies as a tensor argument, and call accelerate "
        "again",
    },
    "Which networks are traced": {
        "graphs_off": "it gets no traced graph with graphs=False",
        "few_convolutions": "it has {} nn.Conv1d or nn.ConvTranspose1d, and a traced graph needs two",
        "few_weights": "it has only {} of its weights in 1-D convolutions, which is too little for our kernels to "
        "gain; torch.compile may speed up its other layers",
        "part_of_whisper": "it is a part of a Whisper; accelerate the whisper.Whisper or "
        "WhisperForConditionalGeneration around it",
        "compiled": "{layer} is compiled; accelerate the uncompiled model instead",
        "inside_compiled": "a module around it is compiled; accelerate the uncompiled model instead",
        "no_entry_point": "it has no forward, nor a method named {}; call its layers from one of those",
        "own_call": "it has a __call__ of its own; move that code into its forward",
        "parametrized": "it has a parametrization of its own; remove it",
    },
    "A call of a network": {
        "not_called_yet": "will be traced and fused by its first call; print this again after that",
        "next_call": "changed its own state in its last call, as filling a cache does; its next call will be traced",
        "layer_by_layer": "it runs layer by layer: {}",
        "around_blocks": "it runs layer by layer, around its blocks: {}",
        "only_blocks": "runs its own code around its blocks: {}",
        "gradients": f"{_LAST_CALL}, with gradients on, though no parameter reaches its result; call it under "
        "torch.no_grad()",
        "huge_signal": "a signal in it has more than 2²⁹ values, which is the limit in training; use a smaller batch",
        "under_mode": f"{_LAST_CALL}, which was under {{}}",
        "no_kernel": f"{_LAST_CALL}, as no kernel can run ({{}}); ours take float32, float16 and bfloat16, with Numba "
        "on a CPU or Triton on a GPU",
        "kernels_failed": f"{_LAST_CALL}, as our kernels cannot be built here",
        "nothing_to_fuse": "it is left to PyTorch, as our kernel takes only batched convolutions that are dense or "
        "depthwise",
        "slower": "it is left to PyTorch, which is faster at this size: our kernels would need its signals transposed "
        "too often, or a launch for each of many short clips",
        "small_layers": "it is left to PyTorch in training, which is faster for layers this small on a CPU, or on a "
        "GPU without CUDA graphs",
        "inner_result": "{layer} takes one of its results, whose gradient autograd must see",
        "spectral_norm": "{layer} has the older spectral norm, which is traced only in training; remove that",
        "weights_elsewhere": "the weights of its convolutions are not stored in them; make them parameters again",
        "cached_parametrizations": "parametrizations are being cached; call it outside parametrize.cached()",
        "object_argument": "it is given a {}, which it might modify; call it without that",
        "first_call_in_capture": "it is first called inside a CUDA graph's capture; call it once before",
        "too_many_traces": "nearly every call needs a new trace: it branches on the length, or an argument varies; "
        "pass numbers that vary as tensors",
    },
    "Effects that a graph would not repeat": {
        "keeps_state": f"it keeps state between calls, in {{}}; {_MOVE_OUT}",
        "writes_input": f"{{layer}} writes to its input or to its weights, or to what may be a view of them; "
        f"{_MOVE_OUT}",
        "writes_container": f"it writes to a list or a dict that it is given; {_MOVE_OUT}",
        "returns_object": "it returns a {}, which cannot be built again; have it return tensors only",
        "reads_object": f"{{layer}} reads a {{}} from a submodule; {_MOVE_OUT}",
        "foreign_random": f"{{layer}} draws random numbers outside PyTorch, with {{}}; {_MOVE_OUT}",
        "own_generator": f"{{layer}} draws from a generator of its own, {{}}; {_MOVE_OUT}",
        "seeds": f"{{layer}} seeds or restores the random number generator; {_MOVE_OUT}",
        "input_output": f"{{layer}} uses {{}}, which a graph would not repeat; {_MOVE_OUT}",
        "submodule_writes": "a {} modifies its argument in place; have it work on a copy",
    },
    "Code that cannot be recorded": {
        "trace_failed": f"tracing {{layer}} failed ({{}}); {_MOVE_IN}",
        "graph_failed": f"its graph failed on this input ({{}}); {_MOVE_IN}",
        "data_dependent": f"a shape or a branch in it depends on the values of a tensor; {_MOVE_IN}",
        "reads_values": f"{{layer}} reads a tensor's values in Python, so what it does next may depend on them; "
        f"{_MOVE_IN}",
        "unknown_result": f"{{layer}} uses {{}}, which cannot be replayed; {_MOVE_IN}",
        "unknown_call": f"{{layer}} calls {{}}, whose result no guard can follow; {_MOVE_IN}",
        "torchscript": f"{{layer}} calls {{}}, which is compiled with TorchScript; {_MOVE_IN}",
        "passes_object": f"{{layer}} passes on an object of class {{}}; {_MOVE_IN}",
        "unknown_tensor": f"{{layer}} uses a tensor whose origin cannot be traced: a global, a list, NumPy or an "
        f"extension; {_MOVE_IN}",
        "unusual_weight": f"{{layer}} reads {{}}, which is {{}}; {_MOVE_IN}",
        "unusual_result": f"{{layer}} computes a sparse tensor, or one of a subclass; {_MOVE_IN}",
        "uninitialised": f"{{layer}} fills an uninitialised tensor; {_MOVE_IN}",
        "in_place": f"{{layer}} modifies a tensor with {{}}; {_MOVE_IN}",
        "writes_argument": f"{{layer}} modifies its argument in place; {_MOVE_IN}",
        "writes_view": f"{{layer}} modifies a tensor through a view of it, or through what would be one at another "
        f"shape; {_MOVE_IN}",
        "own_backward": "{layer} has a backward pass of its own, from a torch.autograd.Function or a write to a signal "
        f"under no_grad; {_ONLY_BLOCKS}",
        "not_trainable": f"{{layer}} {{}}; {_ONLY_BLOCKS}",
        "checkpoints": "{layer} is checkpointed, and a graph would keep its signals; remove that, if they now fit",
        "changes_settings": f"{{layer}} changes autocast, gradients or cuDNN's settings as it runs; {_MOVE_IN}",
    },
    "Models that cannot be run in parts": {
        "whole_clip": "{layer} depends on the whole clip, as a norm over time or a bidirectional layer does",
        "unbounded": "{layer} depends on the whole clip or on all its past, in a way that cannot be followed",
        "not_followed": "{layer} reaches far along time, and its state cannot be found, as {}",
        "uses_length": "{layer} computes with the clip's length",
        "uses_position": "the output of {layer} changes with the position in the clip, or with the clip's length",
        "reads_signal": "{layer} reads a value that depends on the signal, and may branch on it",
        "changes_state": "{layer} changes its own state in a call; it may need model.eval()",
        "at_random": "the output of {layer} changes at random; it may need model.eval()",
        "random_for_clip": "{layer} draws random values that hold for the whole clip, and cannot be kept",
        "mixes_clips": "{layer} mixes the clips of a batch",
        "some_lengths": "it cannot be called on every length of clip ({}); pad its input inside a function",
        "does_not_grow": "the last axis of its output does not grow with the last axis of its input",
        "other_branch": "{layer} takes another branch in clips of more than {} frames",
        "cache_full": "the attention in {layer} has no window, and its KV cache is full after {} frames; flush the "
        "stream, and start a new clip",
    },
    "Streams and padded batches": {
        "mixes_time": "{layer} uses {} in a way that cannot be followed along time",
        "no_backend": "our kernels cannot run ({})",
        "branches_on_length": "its code branches on the length",
        "not_masked": "{layer} mixes time steps, and is not one of our kernels",
        "masks_need_triton": "only the Triton kernels mask rows",
        "cudnn_convolutions": "cuDNN computes its convolutions on this card",
        "downsamples": "it downsamples",
        "pads_end": "{layer} pads the end of a signal",
        "makes_integers": "{layer} turns a signal into integers",
    },
    "Snake modules": {
        "scripted_snake": "it is compiled with TorchScript; accelerate the unscripted model instead",
        "nvidia_snake": "it already runs a fused kernel of its own; build it with use_cuda_kernel=False",
        "unguarded_attribute": f"its attribute {{}} ({{}}) could change without our noticing, so {_CALL_SNAKE}",
        "other_activation": f"its activation, {{}}, is not a Snake, so {_CALL_SNAKE}",
        "extra_parts": f"it has {{}} that a Snake activation lacks: {{}}, so {_CALL_SNAKE}",
        "computed_alpha": f"its alpha is computed, not stored, so {_CALL_SNAKE}",
        "alpha_shape": f"its alpha and beta are not of shape [C] or [1, C, 1], so {_CALL_SNAKE}",
        "other_filter": f"its {{}} does not hold exactly one filter, of an even length from 4 to 32, so {_CALL_SNAKE}",
        "snake_failed": f"it does not run on a [batch, channels, time] tensor ({{}}), so {_CALL_SNAKE}",
        "snake_result": f"it does not return one tensor of its input's shape, so {_CALL_SNAKE}",
        "snake_writes": f"it writes to its input, so {_CALL_SNAKE}",
        "snake_state": f"it keeps state between calls, so {_CALL_SNAKE}",
        "snake_setting": f"what it computes may depend on torch.{{}}(), so {_CALL_SNAKE}",
        "other_numbers": f"its numbers differ from {{}}'s: another formula, epsilon or padding, so {_CALL_SNAKE}",
        "other_gradients": f"its gradients differ from Snake's, so {_CALL_SNAKE}",
        "snake_unknown": f"it cannot be verified ({{}}), so {_CALL_SNAKE}",
        "snake_edited": f"it has been edited or hooked {_AGAIN}",
        "snake_reshaped": f"its tensors have changed shape {_AGAIN}",
        "snake_global": f"{{}} has changed {_AGAIN}",
        "snake_arguments": "it is called with something other than one tensor",
        "snake_input": "its input is not [batch, channels, time]",
        "snake_mode": "it is called under {}",
        "snake_types": "there is no kernel for {}",
        "snake_backend": "no kernel can run here, and our fallback would be no faster",
    },
    "Whisper": {
        "whisper_part": "it is a {}; only a whole {} is accelerated, so pass that",
        "other_encoder": "it is a {}; accelerate it with Whisper's own encoder",
        "monkeypatched": "something has replaced {}; undo that patch",
        "sdpa_off": "Whisper's use_sdpa is off; set MultiHeadAttention.use_sdpa = True",
        "other_layer": "{layer} is a {} from {}; put Whisper's own layer back",
        "adapter": "{layer} is a {} from {}; merge the adapter with merge_and_unload()",
        "replaced_layer": "{layer} calls your function from wb.replace, which the fast path would leave out",
        "replaced_part": "{layer} has had its {} replaced; put Whisper's own back",
        "missing_weight": "{layer} lacks a weight or a bias; put Whisper's own layer back",
        "other_block": "{layer} is not built like Whisper's blocks; put Whisper's own layers back",
        "other_mlp": "{layer} is not a GELU between two linear layers; put Whisper's own back",
        "layer_setting": "{layer} has {}; the fast path needs {}",
        "unusual_parameter": "{layer} is a {}; load the model without quantising or sharding it",
        "other_device": "{layer} is on {}; load it on a CPU or a CUDA device",
        "two_devices": "a weight is on {}, and the input on {}; use one device",
        "whisper_types": "there is no fast path for {} on {}; use float32, float16 or bfloat16, on a CPU or a CUDA "
        "device",
        "whisper_mode": "it is under {}; call it outside that",
        "autocast": "autocast is on; turn it off, and run the model in half precision",
        "encoder_axes": "its input is not a batch of spectrograms; pass [clips, bands, frames]",
        "encoder_input": "its input has another length or type; pass {} frames of {}",
        "encoder_gradients": "gradients are recorded; unless you are training it, call it under torch.no_grad()",
        "encoder_enclosed": "it is in a CUDA graph of yours, or under DataParallel; call it outside that",
        "nothing_to_decode": "give it at least one clip, a prompt that fits the context, and a positive sample_len",
    },
    "transformers' Whisper": {
        "old_transformers": "transformers {} is too old; upgrade it to {} or later",
        "new_transformers": "transformers {} has other decoding loops than the ones that we replace; upgrade "
        "workbench, or install an earlier transformers",
        "needs_graphs": "all that is faster in transformers' Whisper needs graphs=True",
        "own_loop": "{} has a forward or a decoding loop of its own; use transformers' class",
        "dropout": "it is in training mode, with dropout; call model.eval()",
        "other_gelu": "{layer} is not PyTorch's GELU; the fast path needs 'gelu'",
        "other_output_layer": "proj_out has a bias, or another shape than embed_tokens; put Whisper's own layer back",
        "more_outputs": "attentions or hidden states are asked for, as for word timestamps; leave them out",
        "word_timestamps": "word timestamps need its attention weights; wb.transcribe is faster, and more exact",
        "extra_argument": "it is given {}; leave that out",
        "extra_option": "{} is set; leave that out",
        "uneven_prompts": "the prompts of a batch differ in length; decode those clips one at a time",
        "no_end": "give it a max_length, exactly one eos_token_id, and a prompt that does not end with that",
        "max_length": "max_length is out of range; set it between the prompt's length and the context's",
        "other_features": "the encoder's output does not fit the decoder; pass this model's own",
        "beam_processor": "it has a {}; leave that out, or use num_beams=1",
        "beam_sampling": "it has beams together with do_sample or logprob_threshold; use num_beams=1",
    },
    "Layers in a profile": {
        "unfused": "the traced graph runs it in PyTorch",
        "outside": "it is not a Snake, and not in a network that is mostly 1-D convolutions or in a Whisper",
        "encoder_convolutions": "Whisper's fast encoder runs its two convolutions in PyTorch",
        "other_device_type": "there are no kernels for {}",
        "partly_accelerated": "it was accelerated with graphs=False, or only in part; accelerate all of it",
        "not_examined": "it cannot be examined ({})",
    },
}
REFUSALS = SENTENCES["Models that cannot be run in parts"].keys()
_BY_CODE = {code: sentence for group in SENTENCES.values() for code, sentence in group.items()}


class Reason(NamedTuple):
    """Says why a fast path did not run.

    >>> print(Reason("hook", layer="ups.0"))
    ups.0 has a hook or a replaced forward; remove that
    """

    code: str
    details: tuple[object, ...] = ()
    layer: str = ""
    warns: bool = True  # False where the user expects the model's own code to run, as in training

    @property
    def message(self) -> str:
        return _BY_CODE[self.code].format(*self.details, layer=self.layer or "it")

    def __str__(self) -> str:
        return self.message


class Declined(Exception):
    """Makes the caller of a fast path run the model's own code instead. Its one argument is the Reason."""

    @property
    def reason(self) -> Reason:
        return self.args[0]


def decline(code: str, *details: object, layer: str = "", warns: bool = True) -> Declined:
    """Return the exception to raise for this reason."""
    return Declined(Reason(code, details, layer, warns))


def bypass() -> Declined:
    """Return the exception for a call that is not worth a report, such as one that torch.compile is tracing."""
    return decline("bypassed", warns=False)


def warn_of(reason: Reason, what_runs: str) -> None:
    """Warn once, with the message "`what_runs`: `reason`", unless the reason is one that the user expects."""
    if reason.warns:
        runtime.warn_once(f"{what_runs}: {reason}")
