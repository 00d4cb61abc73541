"""Passes the arguments of a module's call to a user's function."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any


class Arguments:
    """Fits the arguments of a module's `forward` to a function whose parameters have other names.

    Keywords go by position, except those that the function's `**kwargs` can take. An optional None at the end is left
    out: transformers passes its layers many, and a kernel should not have to list them.
    """

    def __init__(self, forward: Callable[..., Any], fn: Callable[..., Any] = lambda module, *args: None) -> None:
        own, taken = list(inspect.signature(forward).parameters.values())[1:], list[inspect.Parameter]()
        with contextlib.suppress(ValueError):  # an extension has no signature
            taken = list(inspect.signature(fn).parameters.values())
        named = [each for each in taken if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
        self._defaults = {each.name: each.default for each in own}
        self._names = [each.name for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._fewest = sum(each.default is each.empty for each in named)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in taken)
        self._most = len(named) if takes_any else len(self._names)
        self._accepted = None if takes_any or not taken else {each.name for each in taken}

    def _is_unset(self, name: str, value: object) -> bool:
        return value is None and self._defaults.get(name) is None

    def check(self, keywords: Mapping[str, Any], module: object) -> None:
        """Raise if the function cannot take these keywords, which `fit` has left."""
        if self._accepted is not None and (others := [name for name in keywords if name not in self._accepted]):
            raise TypeError(
                f"{type(module).__name__} is also called with the keywords {others}; give your function **kwargs"
            )

    def fit(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = {name: value for name, value in kwargs.items() if not self._is_unset(name, value)}
        count = len(args)
        for index, name in enumerate(self._names[: self._most]):
            count = max(count, index + 1) if name in keywords or index < self._fewest else count
        values = [*args, *[keywords.pop(name, self._defaults[name]) for name in self._names[len(args) : count]]]
        while self._fewest < count <= len(self._names) and self._is_unset(self._names[count - 1], values[count - 1]):
            count -= 1
        return tuple(values[:count]), keywords
