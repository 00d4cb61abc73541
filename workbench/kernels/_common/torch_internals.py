"""Holds every use of a private PyTorch API. It is checked on torch 2.7, 2.11 and 2.16.

Any release may drop such an API, so each is looked up when it is used. If a fast path needs a missing API, the wrapper
warns once and uses a slower public equivalent, or declines. If a `compat` workaround needs a missing API, the
AttributeError makes `compat.apply` skip that workaround.
"""

import contextlib
import ctypes
import functools
import importlib
import operator
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as nn_module
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ... import runtime
from ...reasons import Declined, decline, warn_of


def _changed(error: Exception) -> Declined:
    return decline("private_api", torch.__version__, runtime.describe(error))


def warn_of_change(consequence: str, error: Exception) -> None:
    """Warn once that a private API is missing or has changed, and say what follows from that."""
    warn_of(_changed(error).reason, consequence)


# Active modes


def current_autograd_node() -> Any:
    """Return the node whose backward pass this thread is running, or None."""
    return getattr(torch._C, "_current_autograd_node", lambda: None)()


def next_autograd_number() -> int:
    """Return the sequence number that autograd will give the next node that this thread makes."""
    return getattr(torch._C._autograd, "_get_sequence_nr", int)()


def running_autograd_number() -> int | None:
    return node._sequence_nr() if hasattr(node := current_autograd_node(), "_sequence_nr") else None


def is_exporting() -> bool:
    """Return whether torch.export is tracing. Up to torch 2.11, torch's own check is true under torch.compile too."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")  # torch 2.7's strict export sets the flag too late
    tracer = getattr(getattr(dynamo, "tls", None), "current_tx", None)
    return torch.compiler.is_exporting() or getattr(tracer, "export", False)


# This is torch.compiler.assume_constant_result, without the seconds that importing the compiler takes.
vars(is_exporting)["_dynamo_marked_constant"] = True


def active_transform() -> str | None:
    """Return the name of the function transform that is running, if any."""
    try:
        if torch._C._are_functorch_transforms_active():
            return "torch.func"
        return "forward-mode differentiation" if forward_ad._current_level >= 0 else None
    except AttributeError:
        return "a version of torch that does not tell whether torch.func or forward-mode differentiation is active"


_this_thread = threading.local()


def push_transparent_mode(dispatch: Callable[[Any, Any, dict[str, Any]], Any]) -> Callable[[], None]:
    """Send this thread's operators through `dispatch(operator, args, kwargs)`, until the returned function is called.

    Our kernels ignore this dispatch mode. We push it directly, since `with mode:` would set process-wide flags.
    """
    modes, mode = torch.utils._python_dispatch, _forwarding_mode()(dispatch)

    def pop(kept: object = mode) -> None:  # torch 2.7 crashes if its stack has the last reference to the mode
        _this_thread.transparent_modes -= 1
        modes._pop_mode()

    modes._push_mode(mode)
    _this_thread.transparent_modes = getattr(_this_thread, "transparent_modes", 0) + 1
    return pop


@functools.cache
def _forwarding_mode() -> Any:
    class Forwarding(dispatch_mode_class()):  # type: ignore[misc]
        def __init__(self, dispatch: Callable[..., Any]) -> None:
            super().__init__()
            self.dispatch = dispatch

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # otherwise the mode's first operator imports Dynamo, which takes seconds

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # PyTorch pops the mode while this method runs. Autograd's threads inherit it, with no count of their own.
            count = getattr(_this_thread, "transparent_modes", 0)
            _this_thread.transparent_modes = max(count - 1, 0)
            try:
                with without_function_modes():  # function modes must not see operators that TorchScript hides
                    return self.dispatch(func, args, kwargs or {})
            finally:
                _this_thread.transparent_modes = count

    return Forwarding


def has_dispatch_mode() -> bool:
    try:
        modes = torch._C._len_torch_dispatch_stack()
        return modes > 0 and modes > getattr(_this_thread, "transparent_modes", 0)
    except AttributeError as error:
        warn_of_change("the kernels run as PyTorch operators, which costs more for each call", error)
        return True


def is_legacy_batched(tensor: Tensor) -> bool:
    """Return whether the tensor comes from the older vmap, as in `torch.autograd.grad(is_grads_batched=True)`."""
    try:
        return torch._C._functorch.is_legacy_batchedtensor(tensor)
    except AttributeError as error:
        warn_of_change("the backward kernel runs as a PyTorch operator, which costs more for each call", error)
        return True


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    if not has_dispatch_mode():
        return contextlib.nullcontext()
    try:
        return torch.utils._python_dispatch._disable_current_modes()
    except AttributeError as error:
        raise _changed(error) from error


# Hooks on tensors


def check_tensor_hooks() -> None:
    """Raise Declined unless the next three functions can work."""
    try:
        operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")(Tensor)
        operator.attrgetter("Variable._execution_engine.queue_callback", "graph._engine_run_backward")(torch.autograd)
        operator.attrgetter("_FunctionBase._register_hook_dict")(torch._C)
    except AttributeError as error:
        raise _changed(error) from error


def requested_gradients() -> list[tuple[Any, int]]:
    """In a backward pass, return what `torch.autograd.grad` was asked for, each as a node and its result's number.

    Autograd tells a node nothing of this, so it is read from the caller's frame. On a GPU that is in another thread.
    """
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    calls = [frame.f_locals for frame in frames if frame.f_code is torch.autograd.graph._engine_run_backward.__code__]
    inputs = [each for call in calls if not call["kwargs"]["accumulate_grad"] for each in call["args"][3]]
    return [(each.grad_fn if isinstance(each, Tensor) else each.node, each.output_nr) for each in inputs]


def divert_hooks(node: Any, numbers: Container[int]) -> dict[int, dict[int, Any]]:
    """Keep an autograd Function's node from calling hooks on these of its results. The dict collects them by result."""
    hooks, register_with = dict[int, Any](), type(node)._register_hook_dict

    def register(result: Tensor) -> None:
        if result.output_nr in numbers:
            hooks[result.output_nr] = result._backward_hooks
        else:
            register_with(result.grad_fn, result)

    node._register_hook_dict = register
    return hooks


class _Unless(functools.partial[Any]):
    """Stands for a hook, and calls it unless `func` is true of the argument."""

    def __call__(self, argument: Any) -> Any:
        return None if self.func(argument) else self.args[0](argument)


def skip_hooks_without_gradient(leaf: Tensor) -> None:
    """For the rest of this backward pass, call a leaf's hooks only if it gets a gradient."""
    before, after, found = leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}, dict[str, bool]()
    hooks = [(store, key, hook) for store in (before, after) for key, hook in store.items()]
    if not hooks or any(isinstance(hook, _Unless) for _, _, hook in hooks):
        return
    for store, key, hook in hooks:
        store[key] = _Unless((lambda grad: grad is None) if store is before else lambda _: found["none"], hook)
    call_after_backward: Any = torch.autograd.Variable._execution_engine.queue_callback
    call_after_backward(leaf.register_hook(lambda grad: found.update(none=grad is None)).remove)
    call_after_backward(lambda: [store.update({key: hook}) for store, key, hook in hooks if key in store])


# The state of an nn.Module, as keys of `vars(module)`

CHILDREN, PARAMETERS, BUFFERS, COMPILED_CALL = "_modules", "_parameters", "_buffers", "_compiled_call_impl"
FORWARD_HOOKS, PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
HOOKS = (FORWARD_HOOKS, PRE_HOOKS, "_backward_hooks", "_backward_pre_hooks")
BUILTIN_ATTRIBUTES = {*vars(nn.Module()), COMPILED_CALL}
# We keep our per-module state in attributes of this OrderedDict. It lives as long as the module, and guards skip it.
HIDDEN_STATE = "_state_dict_hooks"


def hooks_of(module: nn.Module, *, backward: bool = False) -> list[Any]:
    return [hook for key in HOOKS[: 4 if backward else 2] for hook in vars(module)[key].values()]


def weight_norm_hooks(module: nn.Module) -> list[WeightNorm]:
    """Return the pre-hooks by which the older `torch.nn.utils.weight_norm` recomputes a weight in every call."""
    return [hook for hook in vars(module)[PRE_HOOKS].values() if type(hook) is WeightNorm]


def norm_hooks(module: nn.Module) -> list[Any]:
    """Return those, and the pre-hooks of the older `torch.nn.utils.spectral_norm`."""
    return [hook for hook in vars(module)[PRE_HOOKS].values() if type(hook) in (WeightNorm, SpectralNorm)]


def spectral_norm_vectors(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Return u and v, if the module is the parametrization that the newer `spectral_norm` gives a matrix."""
    buffers = vars(module)[BUFFERS]
    is_norm = type(module) is getattr(parametrizations, "_SpectralNorm", None) and buffers.keys() == {"_u", "_v"}
    return (buffers["_u"], buffers["_v"]) if is_norm else None


def check_no_global_hooks(*, backward: bool = False) -> None:
    try:
        hooked: object = nn_module._global_forward_hooks or nn_module._global_forward_pre_hooks
        if hooked:  # `wb.profile` hooks all modules too, but must see the fast paths run
            hooks = [*nn_module._global_forward_hooks.values(), *nn_module._global_forward_pre_hooks.values()]
            hooked = not all([getattr(hook, "only_observes", False) for hook in hooks])  # noqa: C419 (for Dynamo)
        hooked = hooked or (backward and (nn_module._global_backward_hooks or nn_module._global_backward_pre_hooks))
    except AttributeError as error:
        raise _changed(error) from error
    if hooked:
        raise decline("global_hook")


def check_no_cached_parametrizations() -> None:
    """Decline under `parametrize.cached()`, where a weight may differ from what its parameters give now."""
    try:
        if parametrize._cache_enabled:
            raise decline("cached_parametrizations")
    except AttributeError as error:
        raise _changed(error) from error


def is_replica(module: nn.Module) -> bool:
    """Return whether the module is a replica that DataParallel made for one call."""
    return vars(module).get("_is_replica", False)


def uncompiled(module: nn.Module) -> Any:
    """Return the module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module was compiled by `torch.compile`, `module.compile()` or TorchScript."""
    scripted = getattr(getattr(torch, "jit", None), "ScriptModule", ())  # TorchScript is being removed
    return isinstance(module, scripted) or bool(vars(module).get(COMPILED_CALL)) or uncompiled(module) is not module


def call_after_move(cls: Any, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` after each `.to()`, `.cuda()` or `.half()` on a `cls` instance or its parent module."""

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = super(cls, self)._apply(*args, **kwargs)
        callback(self)
        return result

    cls._apply = _apply


class ModuleAlias(nn.Module):
    """Shares another module's parameters, buffers and children, under the same names."""

    _original: nn.Module  # not registered as a child, or the state dict would list every tensor twice

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        shared = (PARAMETERS, BUFFERS, CHILDREN, "_non_persistent_buffers_set", "training")
        vars(self).update({name: vars(module)[name] for name in shared}, _original=module)

    def _replicate_for_data_parallel(self) -> Any:
        return self._original._replicate_for_data_parallel()


# Fused operators


def addmm_activation(bias: Tensor, left: Tensor, right: Tensor, *, gelu: bool) -> Tensor:
    """Return ReLU or the tanh form of GELU of `bias + left @ right`, computed in the epilogue of cuBLASLt's GEMM."""
    try:
        fused = torch._addmm_activation
    except AttributeError as error:
        warn_of_change("linear applies its activation in a second kernel", error)
        y = torch.addmm(bias, left, right)
        return torch.nn.functional.gelu(y, approximate="tanh") if gelu else y.relu()
    return fused(bias, left, right, use_gelu=gelu)


def weight_norm(v: Tensor, g: Tensor) -> Tensor:
    """Return g · v / ‖v‖, with a norm for each row. PyTorch's two weight norms call this operator, and so do traces."""
    return torch._weight_norm(v, g, 0)


def onednn_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Where oneDNN only emulates them, float32 is faster."""
    checks = [getattr(torch.cpu, name, bool) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported")]
    return torch.backends.mkldnn.is_available() and any(check() for check in checks)


def onednn_pack(weight: Tensor, stride: int, dilation: int, input_shape: tuple[int, ...]) -> Tensor:
    """Return a weight [N, C, 1, K] in the blocked layout that oneDNN prefers for such an input, if there is oneDNN."""
    if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        try:
            operators = torch.ops.mkldnn._reorder_convolution_weight, torch.ops.mkldnn._convolution_pointwise
            return operators[0](weight, [0, 0], [1, stride], [1, dilation], 1, input_shape)
        except AttributeError as error:
            warn_of_change("oneDNN reorders a convolution's weight for every tile", error)
    return weight.contiguous(memory_format=torch.channels_last)


def onednn_conv(image: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Convolve an image [1, C, 1, T] with a weight from `onednn_pack`, unpadded. Input and output are channels-last."""
    if weight.is_mkldnn:
        geometry = [0, 0], [1, stride], [1, dilation], 1
        y = torch.ops.mkldnn._convolution_pointwise.default(image, weight, None, *geometry, "none", [], "")
    else:
        with torch.autocast("cpu", enabled=False):
            y = torch.nn.functional.conv2d(image, weight, None, (1, stride), 0, (1, dilation))
    return y.contiguous(memory_format=torch.channels_last)


@functools.cache
def openmp_parallel() -> Callable[[Callable[[], None], int], None] | None:
    """Return `run(function, threads)`, which calls a function on PyTorch's threads, or None without GNU OpenMP."""
    try:
        parallel = linked_libraries().GOMP_parallel
    except (OSError, AttributeError):
        return None
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    parallel.argtypes, parallel.restype = [callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return lambda function, threads: parallel(callback(lambda _: function()), None, threads, 0)


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy many tensors in a few launches."""
    try:
        torch._foreach_copy_(targets, sources)
    except AttributeError as error:
        warn_of_change("weights are cast one by one", error)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


# CUDA graphs


def allocate_from_pool(device: int, pool: Any) -> tuple[Callable[[], None], Callable[[], None]]:
    """Route this stream's allocations to `pool`. Return one function to stop that, and one to free the pool."""
    try:
        end = getattr(torch._C, "_cuda_endAllocateToPool", None) or torch._C._cuda_endAllocateCurrentStreamToPool  # type: ignore[attr-defined]
        begin, release = torch._C._cuda_beginAllocateCurrentStreamToPool, torch._C._cuda_releasePool
    except AttributeError as error:
        raise RuntimeError(_changed(error).reason.message) from error
    begin(device, pool)
    return functools.partial(end, device, pool), functools.partial(release, device, pool)


def current_stream_handle(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def linked_libraries() -> ctypes.CDLL:
    """Return a handle that finds a symbol, on Linux, in any of the libraries that PyTorch links to."""
    return ctypes.CDLL(torch._C.__file__)


# Dynamo


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return torch.compile's guard for these tensors. It raises AttributeError or TypeError if torch has changed.

    It checks class, shape, strides, dtype, device and requires_grad, and that autocast, inference mode, tracing and
    torch.func are as they are now.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def guard_and_allocator(inputs: Sequence[Tensor], y: Tensor) -> tuple[Callable[..., bool], Callable[[], Tensor]] | None:
    """Return a `tensor_guard` for `inputs`, and torch.compile's fast allocator for outputs like `y`.

    The guard also checks that forward-mode differentiation and dispatch modes are off.
    """
    try:
        check, modes = tensor_guard(inputs), torch._C._len_torch_dispatch_stack
        empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{y.device.type}")
    except (AttributeError, TypeError) as error:
        warn_of_change("repeated calls are checked in Python, which is slower on short inputs", error)
        return None

    def matches(*given: Tensor) -> bool:
        return check(*given) and forward_ad._current_level < 0 and not modes()

    return matches, functools.partial(empty, tuple(y.shape), y.stride(), y.dtype)


def dynamo() -> Any:
    """Return `torch._dynamo`, which takes seconds to import. We use its `config`, `exc` and `run`."""
    return importlib.import_module("torch._dynamo")


def dynamo_config_entry(name: str) -> Any:
    """Return a Dynamo config entry. Setting its `.default` affects all threads; in newer torch, assignment does not."""
    return dynamo().config._config[name]


def forget_compiled(function: Any) -> None:
    dynamo().eval_frame.remove_from_cache(function.__code__)


def example_value(node: Any) -> Any:
    """Return the fake tensor that Dynamo recorded for an FX node. Any other argument is returned unchanged."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def example_sizes(node: Any) -> tuple[Any, ...]:
    """Return the shape of an FX node's fake tensor. A symbolic size is read from its hint, which adds no guard."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in example_value(node).shape)


def module_path(node: Any) -> str:
    """Return the dotted path of the module that computes an FX node, from Dynamo's name for it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return re.sub(r"(\._modules)?\['?([^'\]]+)'?\]", r".\2", paths[-1]) if paths else ""


def inductor_stream_getters() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Return the function and the static method that give Inductor the current stream, each as (owner, name)."""
    interface = importlib.import_module("torch._dynamo.device_interface").CudaInterface
    return (torch._C, "_cuda_getCurrentRawStream"), (interface, "get_raw_stream")


# Inductor, without Dynamo


def has_standalone_inductor() -> bool:
    return torch.__version__ >= "2.8"


def inductor_folder() -> Path:
    """Return the folder of Inductor's cache, which it creates."""
    return Path(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def compile_to_file(function: Callable[..., Any], inputs: Sequence[Any], device: torch.device, path: str) -> None:
    """Compile a function of ATen operators for tensors with these shapes, strides and dtypes, and save it atomically.

    It rounds after each operator, as PyTorch does, and times nothing, so that it is compiled alike every time.
    """

    def square(x: Tensor, exponent: float) -> Any:  # Inductor would not round a power
        return x * x if exponent == 2 and x.is_floating_point() else NotImplemented

    examples = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in inputs]
    make_fx = importlib.import_module("torch.fx.experimental.proxy_tensor").make_fx
    settings = {"emulate_precision_casts": True, "triton.autotune_pointwise": False, "dynamic_scale_rblock": False}
    inductor = importlib.import_module("torch._inductor")
    with importlib.import_module("torch._inductor.config").patch(
        settings | {"compile_threads": 1, "shape_padding": False}
    ):
        graph = make_fx(function, {torch.ops.aten.pow.Tensor_Scalar: square}, tracing_mode="fake")(*examples)
        inductor.standalone_compile(graph, examples, dynamic_shapes="from_example_inputs").save(path=path)


def load_compiled(path: Path) -> Callable[..., list[Tensor]]:
    """Load what `compile_to_file` saved. That patches Inductor's config, so `torch.compile` must wait meanwhile."""
    inductor, config = (importlib.import_module(f"torch._inductor{name}") for name in ("", ".config"))
    with dynamo().convert_frame.compile_lock, config.patch(compile_threads=1):
        return inductor.CompiledArtifact.load(path=str(path))


# Global flags and the dispatcher, for `compat`

_FLAGS = {  # the getter and the setter in torch._C
    "cudnn": ("_get_cudnn_enabled", "_set_cudnn_enabled"),
    "flash_attention": ("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    "efficient_attention": ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    "cudnn_attention": ("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    "math_attention": ("_get_math_sdp_enabled", "_set_sdp_use_math"),
    "attention_priority": ("_get_sdp_priority_order", "_set_sdp_priority_order"),
    "script_fuser": ("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    "script_fuser_on_gpu": ("_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu"),
}


def get_flag(flag: str) -> Any:
    return getattr(torch._C, _FLAGS[flag][0])()


def set_flag(flag: str, value: object) -> None:
    getattr(torch._C, _FLAGS[flag][1])(value)


def flag_setters(flag: str) -> list[tuple[Any, str]]:
    """Return each place that holds the flag's setter, as (owner, name). `cudnn.enabled` has its own reference."""
    extra = [(vars(type(torch.backends.cudnn))["enabled"], "setter")] if flag == "cudnn" else []
    return [(torch._C, _FLAGS[flag][1]), *extra]


def script_callable_classes() -> list[type]:
    """Return the classes of TorchScript's functions and methods, if this torch still has them."""
    return [getattr(torch._C, name) for name in ("ScriptFunction", "ScriptMethod") if hasattr(torch._C, name)]


def override_cuda_kernel(operator: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Register a kernel over an ATen operator's current CUDA kernel. Return the function that removes it."""
    library, key = torch.library.Library("aten", "IMPL"), f"aten/{operator}/CUDA"
    # torch.library refuses a second Python kernel for one key, although the dispatcher keeps a stack of them.
    torch.library._impls.discard(key)
    library.impl(operator, kernel, "CUDA")
    torch.library._impls.remove(key)
    library._op_impls.remove(key)
    return library._destroy


def count_cuda_kernels(operator: str) -> int:
    lines = torch._C._dispatch_dump(f"aten::{operator}").splitlines()
    return sum(line.startswith(("CUDA:", "CUDA (")) for line in lines)


def redispatch_to_cuda(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)


@functools.cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """Return the operator's C++ decomposition into other operators, if it has one."""
    found = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    return functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd) if found else None


def dispatch_mode_class() -> Any:
    return torch.utils._python_dispatch.TorchDispatchMode


def to_argument_parser() -> Callable[..., Any]:
    """Return the function that turns the arguments of `Tensor.to` into (device, dtype, non_blocking, memory_format)."""
    return torch._C._nn._parse_to


# Nested arguments, checks and profiling


def leaves_of(value: object) -> list[Any]:
    """Return the values in nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_leaves(value)


def flatten(value: object) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the leaves, and a function that rebuilds the value from new leaves. Registered pytree classes work too."""
    leaves, spec = torch.utils._pytree.tree_flatten(value, lambda leaf: isinstance(leaf, torch.Size))
    return leaves, lambda others: torch.utils._pytree.tree_unflatten(others, spec)


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Return a copy of each of these tensors of one type. A GPU makes those of dense tensors in one launch."""
    try:
        return list(torch._foreach_mul(tensors, True if tensors[0].dtype == torch.bool else 1))
    except AttributeError as error:
        warn_of_change("gradients are copied one by one", error)
        return list(map(Tensor.clone, tensors))


def tensor_from_arguments(values: list[int], device: torch.device) -> Tensor:
    """Return an int64 tensor whose values reach the device as kernels' arguments, and so are part of a CUDA graph."""
    result = torch.zeros(len(values), dtype=torch.int64, device=device)
    try:
        torch._foreach_add_(result.split(1), values)
    except AttributeError as error:
        warn_of_change("a table is filled one value at a time", error)
        list(map(Tensor.fill_, result, values))
    return result


def dropout(x: Tensor, kept_share: float, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Return the result and the mask of `native_dropout`, which takes no generator, from the same random numbers."""
    if x.is_cuda:
        try:
            y, kept = torch._fused_dropout(x, kept_share, generator)
            return y, kept.bool()
        except AttributeError as error:
            warn_of_change("dropout may get other random numbers than the stock model's", error)
    kept = torch.empty_like(x).bernoulli_(kept_share, generator=generator)
    return x * kept / kept_share, kept.bool()


def storages_in(value: object) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if torch._C._has_storage(tensor)]


# Returns PyTorch's count of the in-place operations on a tensor. A training step reads it a thousand times.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an ATen operator modifies in place."""
    given = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    written = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    return tensors_in([given.get(name) for name in written])


@contextlib.contextmanager
def nan_filled_allocations() -> Iterator[None]:
    """Turn on deterministic mode, in which `empty` fills with NaN, even in C++ extensions and backward passes.

    The public setter would import the compiler, which takes seconds.
    """
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*deterministic", UserWarning)
            yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def without_compilation() -> contextlib.AbstractContextManager[object]:
    """Make compiled functions run eagerly, so that our modes cause no recompilations, whose number Dynamo limits."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def without_function_modes() -> contextlib.AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    """Return a named range for `torch.profiler`. `record_function` costs microseconds even with no profiler."""
    fast = getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)
    return fast(name)
