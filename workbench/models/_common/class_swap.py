"""Changes a module's behaviour by swapping its `__class__` for a subclass of the same name, and back.

Setting `forward` on the instance would be simpler, but DataParallel's replicas would then call the original's weights,
and pickles would refer to this package. After a class swap the module keeps its identity, attributes and `forward`.
"""

import copy
import copyreg
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels._common.torch_internals import BUFFERS, CHILDREN, COMPILED_CALL, PARAMETERS
from ...patch import Patch
from ...runtime import Unsupported, warn_fallback
from .observers import observers

Path = tuple[str, ...]


def original_class(module: nn.Module) -> type:
    """The module's class before it was accelerated."""
    return vars(type(module)).get("_original_class", type(module))


def shallow_clone(module: nn.Module) -> Any:
    """An unaccelerated copy of one module. It shares the tensors and children, but has its own hooks and attributes."""
    clone: nn.Module = object.__new__(original_class(module))
    state = vars(clone)
    state.update(vars(module))
    for key, value in vars(module).items():
        if isinstance(value, (dict, list, set)):  # `copy.copy` is slow for the OrderedDicts that every module has
            state[key] = value.copy() if type(value) is OrderedDict else copy.copy(value)
    state.pop(COMPILED_CALL, None)  # it is bound to the original
    return clone


def clone_module(module: nn.Module, replace: Callable[[Path, Tensor], Tensor | None], path: Path = ()) -> Any:
    """An unaccelerated copy of the module tree, with each tensor passed through `replace`.

    Unlike `copy.deepcopy`, it copies no weights and works on any module.
    """
    state = vars(clone := shallow_clone(module))
    for store in (state[PARAMETERS], state[BUFFERS]):
        store.update({name: replace((*path, name), t) for name, t in store.items() if t is not None})
    for name, child in vars(module)[CHILDREN].items():
        state[CHILDREN][name] = child if child is None else clone_module(child, replace, (*path, name))
    return clone


def make_swappable(subclass: Any, current: type) -> Any:
    """Give `subclass` its base's name, and prepare it for modules whose class is now `current`."""
    (base,) = subclass.__bases__

    def reduce(self: Any, protocol: object) -> tuple[Any, ...]:
        """A pickle or a copy gets the original class."""
        if type(self) is not subclass:
            return super(subclass, self).__reduce_ex__(protocol)
        return copyreg._reconstructor, (base, object, None), self.__getstate__()  # type: ignore[attr-defined]

    subclass._original_class, subclass._previous_class, subclass._undone = base, current, False
    subclass.__reduce_ex__, subclass._engine_caches = reduce, weakref.WeakKeyDictionary()
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(subclass, name, getattr(base, name))
    return subclass


def _trying_first(cls: Any, name: str, fast_path: Callable[..., Any], fallback: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is cls and not cls._undone:  # parametrizations and FSDP swap the class too
            try:
                if not torch.compiler.is_compiling() and observers:
                    with observers[0].fast_path(self):
                        return fast_path(self, *args, **kwargs)
                return fast_path(self, *args, **kwargs)
            except Unsupported as reason:
                warn_fallback(fallback, reason)
        if name == "__call__":
            return super(cls, self).__call__(*args, **kwargs)
        return getattr(cls._original_class, name)(self, *args, **kwargs)

    return method if name == "__call__" else functools.wraps(getattr(cls._original_class, name))(method)


def fast_path_class(module: nn.Module, fast_paths: Mapping[str, Callable[..., Any]], fallback: str) -> Any:
    """A class for `module`, in which each named method first tries its `fast_path(module, *args, **kwargs)`.

    If that raises Unsupported, the method runs as it did before, and a warning gives `fallback` and the reason.
    """

    class Fast(original_class(module)):  # type: ignore[misc]
        pass

    make_swappable(Fast, type(module))
    for name, fast_path in fast_paths.items():
        setattr(Fast, name, _trying_first(Fast, name, fast_path, fallback))
    return Fast


def _undo_swap(swapped_to: weakref.ref[Any], swapped: weakref.ref[Any]) -> None:
    """Patches can be undone in any order: if a later swap is still active, it skips this one when it is undone."""
    if (subclass := swapped_to()) is not None:
        subclass._undone = True
        for cache in subclass._engine_caches.values():
            cache.clear()
        subclass._engine_caches.clear()
    module = swapped()
    while vars(type(module)).get("_undone"):
        module.__class__ = type(module)._previous_class  # type: ignore[union-attr]


def swap_class(module: nn.Module, subclass: type, name: str | None, patch: Patch) -> None:
    """The patch keeps neither the module alive nor its class, which holds the module's engines."""
    patch._record(name, functools.partial(_undo_swap, weakref.ref(subclass), weakref.ref(module)))
    module.__class__ = subclass
