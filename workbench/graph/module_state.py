"""Walks over the state of a module, in order to clone it, to guard it, or to save and restore it."""

import contextlib
import copy
import inspect
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels._common import torch_internals
from ..kernels._common.torch_internals import BUFFERS, BUILTIN_ATTRIBUTES, CHILDREN, COMPILED_CALL, PARAMETERS

Path = tuple[str, ...]
CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)
TRAINED_CONVOLUTIONS = (*CONVOLUTIONS, nn.Conv2d, nn.ConvTranspose2d)  # only the training kernels take two dimensions
_MAX_DEPTH = 4  # how far nested containers and config objects are followed
_SCALARS = {int, float, bool, str, type(None)}


def original_class(module: nn.Module) -> type:
    """Return the class that the module had before it was accelerated or replaced."""
    return vars(type(module)).get("_original_class", type(module))


def replacement_of(module: nn.Module) -> Any:
    """Return what `replace` has put in place of the module's `forward`, or None."""
    return vars(type(module)).get("_replacement")


def is_scripted(module: nn.Module) -> bool:
    """Return whether it is a TorchScript module, which keeps its state outside Python and cannot be cloned."""
    return not isinstance(vars(module).get(PARAMETERS), dict)


def has_forward(module: nn.Module) -> bool:
    """Return whether the module can be called. A container, or a codebook with only `encode`, cannot."""
    return inspect.getattr_static(module, "forward") is not vars(nn.Module)["forward"]


def convolutions_in(module: nn.Module, kinds: tuple[type, ...] = CONVOLUTIONS) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, kinds)]


def weights_of(module: nn.Module) -> list[Tensor]:
    """Return the parameters and the buffers, since `remove_parametrizations` may leave a weight as a buffer."""
    return [*module.parameters(), *module.buffers()]


def running_modules(below: CodeType) -> list[nn.Module]:
    """Return the modules with a method that is running inside the function with this code, the innermost first.

    Only global hooks could otherwise find the modules that a function calls, and those would disturb other threads.
    """
    found: list[nn.Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not below:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            found.append(owner)
        frame = frame.f_back
    return found


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that the module's code has set, without a weight that a norm's hook recomputes."""
    state, recomputed = vars(module), {hook.name for hook in torch_internals.norm_hooks(module)}
    return {key: state[key] for key in sorted(state.keys() - BUILTIN_ATTRIBUTES - recomputed)}


def _is_config_object(value: object) -> bool:
    """Return whether it is an object that only holds attributes, such as a config."""
    is_machinery = callable(value) or isinstance(value, ModuleType | logging.Logger)
    return type(getattr(value, "__dict__", None)) is dict and not is_machinery


class StateWalker:
    """Visits an attribute of a module, and every value in its nested containers and config objects."""

    def __init__(self) -> None:
        self._configs: dict[int, Any] = {}  # by id, as many modules may share a config, and it may refer to itself

    def begin(self, config: Any) -> Any:
        """Return the result to use for a config object if one of its own attributes refers back to it."""
        return config

    def visit(self, value: Any, items: Any, attributes: dict[str, Any] | None) -> Any:
        """Return the result for one value, given the results for its items and its attributes, if it has any.

        `items` is a dict for a dict, a list for a list, a tuple or a deque, and otherwise None.
        """
        raise NotImplementedError

    def walk(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if _SCALARS.issuperset(map(type, value if type(value) is tuple else [value])):
            return value  # most attributes are scalars, or tuples of them, which cannot change
        if id(value) in self._configs:
            return self._configs[id(value)]
        items: Any = None
        attributes = None
        if depth and not isinstance(value, Tensor) and _is_config_object(value):
            self._configs[id(value)] = self.begin(value)
            attributes = {key: self.walk(item, depth - 1) for key, item in vars(value).items()}
        if depth and isinstance(value, list | tuple | deque):
            items = [self.walk(item, depth - 1) for item in value]
        elif depth and isinstance(value, dict):
            items = {key: self.walk(item, depth - 1) for key, item in dict.items(value)}
        result = self.visit(value, items, attributes)
        if attributes is not None:
            self._configs[id(value)] = result
        return result


# Cloning


def shallow_clone(module: nn.Module) -> Any:
    """Return an unaccelerated copy of one module. It shares the tensors and children, but not hooks or attributes."""
    clone: nn.Module = object.__new__(original_class(module))
    state = vars(clone)
    state.update(vars(module))
    for key, value in vars(module).items():
        if isinstance(value, (dict, list, set)):  # `copy.copy` is slow for the OrderedDicts that every module has
            state[key] = value.copy() if type(value) is OrderedDict else copy.copy(value)
    state.pop(COMPILED_CALL, None)  # it is bound to the original
    return clone


def clone_module(
    module: nn.Module, replace: Callable[[Path, Tensor], Tensor | None] = lambda _, tensor: tensor, path: Path = ()
) -> Any:
    """Return an unaccelerated copy of the module tree, with each parameter and buffer passed through `replace`.

    Unlike `copy.deepcopy`, it copies no weights and works on any module.
    """
    state = vars(clone := shallow_clone(module))
    for store in (state[PARAMETERS], state[BUFFERS]):
        store.update({name: replace((*path, name), t) for name, t in store.items() if t is not None})
    for name, child in vars(module)[CHILDREN].items():
        state[CHILDREN][name] = child if child is None else clone_module(child, replace, (*path, name))
    return clone


class IsolatedClone(StateWalker):
    """Holds a clone that can be called without changing the model. `replace(name, tensor)` supplies its tensors.

    `parts` has the path, the original and the clone of each module, starting with the root.
    """

    def __init__(self, model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace
        self.module: nn.Module = clone_module(model, lambda path, tensor: replace(".".join(path), tensor))
        originals, clones = (dict(each.named_modules(remove_duplicate=False)) for each in (model, self.module))
        self.parts = [(path, originals[path], part) for path, part in clones.items()]
        self._counterparts = {original: part for _, original, part in self.parts}
        for path, original, part in self.parts:
            for key, value in own_attributes(original).items():
                self._name = f"{path}.{key}".lstrip(".")
                vars(part)[key] = self.walk(value)

    def begin(self, config: Any) -> Any:
        try:
            return copy.copy(config)
        except Exception:  # the guards still detect a write to it
            return config

    def visit(self, value: Any, items: Any, attributes: dict[str, Any] | None) -> Any:
        if isinstance(value, Tensor):
            return self._replace(self._name, value)
        if issubclass(type(value), nn.Module):  # a submodule that is also kept in a list, but not a weak proxy of one
            return self._counterparts.get(value, value)
        if isinstance(value, tuple):
            return tuple(items) if type(value) is tuple and items else value
        if items is None and attributes is None and not isinstance(value, set | np.ndarray):
            return value
        clone = self.begin(value) if attributes is None else self._configs[id(value)]
        if clone is not value:
            for key, item in items.items() if isinstance(items, dict) else enumerate(items or ()):
                clone[key] = item
            if attributes is not None:
                vars(clone).update(attributes)
        return clone


# Saving and restoring


def refill(container: Any, items: Iterable[Any]) -> None:
    """Replace the contents of a dict, a set, a list or a deque. A dict takes pairs."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _contents(container: Any) -> list[Any]:
    return list(dict.items(container) if isinstance(container, dict) else container)


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *dict.values(container)] if isinstance(container, dict) else container))


class _Saver(StateWalker):
    def __init__(self) -> None:
        super().__init__()
        self.containers: list[tuple[Any, list[Any], list[int]]] = []
        self.tensors: list[Tensor] = []

    def save(self, container: Any) -> None:
        self.containers.append((container, _contents(container), _identities(container)))

    def visit(self, value: Any, items: Any, attributes: dict[str, Any] | None) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict | list | set | deque):
            self.save(value)
        if attributes is not None:
            self.save(vars(value))


def _restore_attributes(state: dict[str, Any], before: dict[str, Any]) -> None:
    """Restore a module's `__dict__` without emptying it, since other threads may be calling the module."""
    for key in state.keys() - before.keys():
        del state[key]
    state.update(before)


@contextlib.contextmanager
def restored(modules: Iterable[nn.Module], tensors: Iterable[Tensor] | None = None) -> Iterator[None]:
    """Put back the attributes of these modules, and what they contain, when the block ends.

    If `tensors` is given, their values are put back too, and so are those of the tensors among the attributes.
    """
    saver = _Saver()
    with contextlib.ExitStack() as undo:
        for module in modules:
            undo.callback(_restore_attributes, vars(module), dict(vars(module)))
            for value in own_attributes(module).values():
                saver.walk(value)
            for key in () if is_scripted(module) else (BUFFERS, PARAMETERS, CHILDREN):
                saver.save(vars(module)[key])
        for tensor in () if tensors is None else {*saver.tensors, *tensors}:
            if tensor.layout == torch.strided and not (tensor.is_meta or nn.parameter.is_lazy(tensor)):
                undo.callback(_restore_tensor, tensor, tensor.detach().to("cpu", copy=True))
        try:
            yield
        finally:
            for container, contents, identities in saver.containers:
                if _identities(container) != identities:
                    refill(container, contents)


def _restore_tensor(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        tensor.data = value.to(tensor.device)
    elif not torch.equal(tensor.cpu(), value):
        tensor.data.copy_(value)
