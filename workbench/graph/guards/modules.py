"""Guards a module's classes, hooks and attributes.

The values in its tensors are not guarded. Writes through `.data` do not bump `Tensor._version`, so we cannot detect
them, and every fast path reads or checksums the current weights instead.
"""

import contextlib
import functools
import gc
import operator
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import BUFFERS, CHILDREN, HIDDEN_STATE, HOOKS, PARAMETERS
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...reasons import decline
from ..module_state import StateWalker, original_class, own_attributes, replacement_of
from . import dict_writes

_WATCHED_FROM = 4  # checks. The faster checks take some milliseconds to set up
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_STATE = operator.attrgetter("__dict__")
_CHANGED = (KeyError, AttributeError, RuntimeError, ValueError)  # deleted, or now an array that == cannot compare


def check_not_hooked(
    module: nn.Module, name: str, *, backward: bool = False, own_call: bool = False, ignoring: Container[str] = ()
) -> None:
    """Decline if calling the module runs more than its class's `forward`, or the older weight norm.

    `backward` counts backward hooks too, and `own_call` allows its class a `__call__`. A hook or a `__call__` does not
    count if it is defined in one of the Python modules in `ignoring`.
    """
    extras = torch_internals.hooks_of(module, backward=backward) + [original_class(module).__call__] * (not own_call)
    extras = [each for each in extras if each is not nn.Module.__call__]
    extras = [each for each in extras if not ignoring or getattr(each, "__module__", "") not in ignoring]
    if len(extras) > len(torch_internals.weight_norm_hooks(module)) or "forward" in vars(module):
        raise decline("offloaded" if hasattr(module, "_hf_hook") else "hook", layer=name)


def _is_hashable(value: object) -> bool:
    with contextlib.suppress(TypeError):
        hash(value)
        return True
    return False


class _Matcher:
    """Compares equal to any value that passes `test`."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __eq__(self, other: object) -> bool:
        return self.test(other)


class _Snapshots(StateWalker):
    """Takes snapshots: `walk(value)` returns an object that compares equal to the value until the value is mutated."""

    def __init__(self) -> None:
        super().__init__()
        self.configs: list[tuple[Any, dict[str, Any]]] = []  # stored separately, as `==` does not compare attributes

    def visit(self, value: Any, items: Any, attributes: dict[str, Any] | None) -> Any:
        if isinstance(value, Tensor):
            reference = weakref.ref(value)
            return _Matcher(lambda other: reference() is other)
        if isinstance(value, np.ndarray):
            return _Matcher(functools.partial(np.array_equal, value.copy()))
        if isinstance(value, set):
            return set(value)
        if items is not None:
            return tuple(items) if isinstance(value, tuple) else deque(items) if isinstance(value, deque) else items
        if attributes is not None:
            self.configs.append((value, attributes))
        return value

    def of_module(self, module: nn.Module) -> dict[str, Any]:
        """Return a snapshot of `vars(module)`. It shares PyTorch's own dicts, as `==` skips an identical object."""
        recomputed = dict.fromkeys((hook.name for hook in torch_internals.norm_hooks(module)), mock.ANY)
        return vars(module) | {key: self.walk(value) for key, value in own_attributes(module).items()} | recomputed


@dataclass(frozen=True)
class _ModuleGuard:
    parent: int  # an index into Guards.modules
    name: str
    cls: type
    keys: tuple[str, ...]  # hooks and instance attributes
    values: tuple[Any, ...]
    class_keys: tuple[str, ...]  # methods and class attributes, which the instance must not shadow
    class_values: tuple[Any, ...]
    read: Callable[[dict[str, Any]], tuple[Any, ...]] = field(compare=False)
    read_class: Callable[[type], tuple[Any, ...]] = field(compare=False)

    @classmethod
    def of(cls, module: nn.Module, parent: int, name: str) -> Self:
        state, original = vars(module), original_class(module)
        keys = (*HOOKS, *own_attributes(module))
        defined = {key for base in original.__mro__ if base not in nn.Module.__mro__ for key in vars(base)}
        own = sorted(key for key in defined if not (hasattr(nn.Module, key) or key[:2] == "__"))
        class_keys = ("__call__", "__init__", *(key for key in ("forward", *own) if key not in state))
        read, read_class = operator.itemgetter(*keys), operator.attrgetter(*class_keys)
        values = tuple(map(_Snapshots().walk, read(state)))
        return cls(parent, name, original, keys, values, class_keys, read_class(original), read, read_class)

    def holds_while_compiling(self, module: nn.Module) -> bool:
        """Make the same comparisons as `Guards.check`, in a form that Dynamo can trace."""
        return (
            tuple([getattr(module, key) for key in self.keys]) == self.values
            and tuple([getattr(self.cls, key) for key in self.class_keys]) == self.class_values
            and not any([key in module.__dict__ for key in self.class_keys])  # noqa: C419
        )


class Guards:
    """Guards a small module and its descendants, in a way that torch.compile can trace.

    It finds submodules by name, so it also holds for a copy or a DataParallel replica.
    """

    def __init__(self, root: nn.Module) -> None:
        named = dict(root.named_modules(remove_duplicate=False))
        index = {path: at for at, path in enumerate(named)}
        places = [(module, *path.rpartition(".")[::2]) for path, module in named.items()]
        self.modules = [_ModuleGuard.of(module, index[parent], name) for module, parent, name in places]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guards) and self.modules == other.modules

    def check(self, root: Any, compiling: bool = False) -> list[Any] | None:
        """Return the modules in the order of `named_modules`, or None if anything has changed."""
        modules: list[Any] = []
        try:
            for guard in self.modules:
                module = getattr(modules[guard.parent], CHILDREN)[guard.name] if modules else root
                is_swapped_child = guard.name and type(module) is not guard.cls
                if is_swapped_child and (original_class(module) is not guard.cls or replacement_of(module)):
                    return None
                if compiling:
                    if not guard.holds_while_compiling(module):
                        return None
                elif (
                    guard.values != guard.read(state := module.__dict__)
                    or guard.class_values != guard.read_class(guard.cls)
                    or not state.keys().isdisjoint(guard.class_keys)
                ):
                    return None
                modules.append(module)
            return modules
        except _CHANGED:
            return None


class StrictGuards:
    """Guards a module for an engine, which stores its tensors or their addresses. It does not keep the root alive.

    Beyond what `Guards` covers, it checks the training mode, the set of attributes, the contents of config objects, and
    the identity, address and layout of every tensor. A model has hundreds of modules, and a short call takes less than
    a millisecond. So the check has no loop in Python, and skips the modules' dicts while none of them is written to.
    """

    def __init__(self, root: nn.Module) -> None:
        modules, snapshots = list(root.modules()), _Snapshots()
        self._descendants, self._types = modules[1:], list(map(type, modules[1:]))
        self._states = list(map(snapshots.of_module, modules))
        self._states[0][HIDDEN_STATE] = mock.ANY  # it refers to these guards, and a cycle would delay freeing them
        classes = {cls for module in modules for cls in type(module).__mro__} - {*nn.Module.__mro__}
        self._classes, self._class_states = list(classes), [dict(vars(cls)) for cls in classes]
        self._configs, self._config_states = ([each[at] for each in snapshots.configs] for at in range(2))
        self._call, self._replacement = nn.Module.__call__, replacement_of(root)
        self._children = list(vars(root)[CHILDREN])
        self.covered = set(map(id, [*modules, *self._configs, *classes]))  # the objects whose attributes are guarded
        stores = [vars(module)[key] for module in modules for key in (PARAMETERS, BUFFERS, CHILDREN, *HOOKS)]
        self._empty, self._stores = [store for store in stores if not store], list(filter(None, stores))
        self._views = [store.values() for store in self._stores]
        self._names, self._members = list(chain.from_iterable(self._stores)), list(chain.from_iterable(self._views))
        self._tensors = [t for t in self._members if type(t) in PLAIN_TENSORS and t.layout == torch.strided]
        self._addresses, self._layout = list(map(Tensor.data_ptr, self._tensors)), self._tensor_layout()
        self._layout_guard: Callable[..., bool] | None = None
        self._dicts, self._checks = list(map(_STATE, self._descendants)), 0
        self._writes: int | None = None  # `dict_writes.count()`, when the dicts were last found unchanged
        # A list, an array or the order of an OrderedDict can change without a write to the dict that holds it.
        mutable: list[Any] = [
            (vars(each), key, snapshot[key])
            for each, snapshot in zip(self._descendants, self._states[1:], strict=True)
            for key, value in own_attributes(each).items()
            if not _is_hashable(value)
        ]
        ordered = [vars(each) for each in modules[1:] if type(vars(each)[CHILDREN]) is OrderedDict]
        mutable += [(state, CHILDREN, state[CHILDREN].copy()) for state in ordered]
        self._owners, self._keys, self._values = ([each[at] for each in mutable] for at in range(3))

    def _tensor_layout(self) -> object:
        return list(map(_SHAPE_AND_DTYPE, self._tensors)), list(map(Tensor.stride, self._tensors))

    def storage_unchanged(self) -> bool:
        """Return whether every tensor is at its old address. That is cheap, and makes an old engine safe to run."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def _dicts_unchanged(self) -> bool:
        """Check the descendants' attributes, and all the modules' classes, parameters, buffers, children and hooks."""
        if not all(map(operator.is_, map(_STATE, self._descendants), self._dicts)):
            return False
        if self._writes is not None and self._writes == dict_writes.count():
            return self._values == list(map(operator.getitem, self._owners, self._keys))
        self._checks += 1
        if self._checks == _WATCHED_FROM:
            class_dicts = gc.get_referents(*map(vars, self._classes))  # `vars` gives only a proxy of each
            dict_writes.watch([*self._dicts, *self._stores, *self._empty, *class_dicts])
        writes = dict_writes.count() if self._checks >= _WATCHED_FROM else None
        unchanged = (
            not any(self._empty)
            and self._names == list(chain.from_iterable(self._stores))
            and all(map(operator.is_, chain.from_iterable(self._views), self._members))
            and self._states[1:] == self._dicts
            and self._class_states == list(map(vars, self._classes))
        )
        self._writes = writes if unchanged else None
        return unchanged

    def _layout_unchanged(self) -> bool:
        """Check the tensors' shapes, strides and dtypes. PyTorch's own guard is faster, but fails for more reasons."""
        if self._layout_guard and self._layout_guard(*self._tensors):
            return True
        if (unchanged := self._tensor_layout() == self._layout) and self._checks == _WATCHED_FROM:
            with contextlib.suppress(AttributeError, TypeError):
                self._layout_guard = torch_internals.tensor_guard(self._tensors)
        return unchanged

    def check(self, root: nn.Module) -> bool:
        try:
            return (
                self._dicts_unchanged()
                and self._types == list(map(type, self._descendants))
                and self._states[0] == vars(root)
                and self._children == list(vars(root)[CHILDREN])
                and self._config_states == list(map(vars, self._configs))
                and self._call is nn.Module.__call__
                and self._replacement is replacement_of(root)
                and self.storage_unchanged()
                and self._layout_unchanged()
            )
        except _CHANGED:
            return False

    def changed(self, root: nn.Module) -> str:
        """Return the path of an attribute that has changed, or a general phrase. Call it after a failed check."""
        paths = {module: path for path, module in root.named_modules()}
        for module, before in zip([root, *self._descendants], self._states, strict=True):
            for key in sorted(vars(module).keys() | before.keys()):
                with contextlib.suppress(*_CHANGED):
                    if [before[key]] == [vars(module)[key]]:
                        continue
                return f"{paths.get(module, '')}.{key}".lstrip(".")
        return "a layer, tensor or config"
