"""Tells the patch how each network ran in its last call: what was fused, or why nothing was."""

import weakref
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from typing import NoReturn

from torch import nn

from ...patch import Patch
from ...runtime import Unsupported
from .cost_model import Cost
from .operations import convolutions_in

NOT_YET = "will be traced and fused by its first call without gradients; print this again after that"
NEXT_CALL = "changed its own state in its last call, as filling a cache does; its next call will be traced"
LAYER_BY_LAYER = "it runs layer by layer"
_CHECKED_FIRST, _CHECKED_EVERY = 4, 16  # calls


@dataclass
class Refusal:
    """Checking a large model's guards only to decline it again would slow it down. So most calls skip that."""

    kind: Hashable
    count: int = 0

    def stands(self, kind: Hashable) -> bool:
        self.count += 1
        return kind == self.kind and self.count >= _CHECKED_FIRST and self.count % _CHECKED_EVERY > 0


@dataclass
class Status:
    name: str
    outermost: bool
    declined: str = ""  # the reason that it last warned of
    side_effects: set[str] = field(default_factory=set)  # those of consecutive traces
    given_up: str = ""  # guards are no use for a model that changes itself, so this outlasts them
    costs: dict[tuple[str, str], Cost] = field(default_factory=dict)  # by method and device type
    refusal: Refusal | None = None  # if its last call was declined


def _is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def label_of(name: str, method: str) -> str:
    """The key of a network's note."""
    return name if method == "__call__" else f"{name}.{method}()".lstrip(".")


class Statuses(weakref.WeakKeyDictionary[nn.Module, Status]):
    """Of the networks of one `accelerate`. It keeps neither them nor the patch alive."""

    def __init__(self, patch: Patch) -> None:
        super().__init__()
        self._patch = weakref.ref(patch)

    def report(
        self, module: nn.Module, method: str, text: str, skipped: bool = False, paths: Container[str] = ()
    ) -> None:
        """The submodules at `paths` now run from this module's graph, so their own notes are dropped."""
        name, patch = self[module].name, self._patch()
        label = label_of(name, method)
        if patch is None or (patch.skipped.get(name) if skipped else patch._notes.get(label)) == text:
            return
        for other, note in list(patch._notes.items()):
            if other == label or (note == NOT_YET and _is_within(name, other)):
                patch._notes.pop(other, None)
        for path, part in module.named_modules() if paths else ():
            if path in paths and part in self:
                patch._notes.pop(self[part].name, None)
        if patch.skipped.get(name, "").startswith(LAYER_BY_LAYER):
            patch.skipped.pop(name, None)
        if skipped:
            patch.skipped[name] = text
        else:
            patch._notes[label] = text

    def report_if_listed(self, module: nn.Module, method: str, text: str) -> None:
        """For a cause that stops every network in the model, so that its blocks do not each get a line."""
        status, patch = self[module], self._patch()
        if status.outermost or (patch and label_of(status.name, method) in patch._notes):
            self.report(module, method, text)

    def decline(self, module: nn.Module, method: str, reason: Unsupported) -> NoReturn:
        """There is nothing to warn of if all its convolutions are in inner networks, which are traced instead."""
        if not reason.args:
            raise reason
        inner = [part for part in module.modules() if part in self and part is not module]
        if set(convolutions_in(module)) <= {layer for part in inner for layer in convolutions_in(part)}:
            self.report(module, method, f"runs its own code around its blocks: {reason}")
            raise Unsupported
        # One cause, such as a hook, stops every network around it. Only the outermost tells of it.
        status, why = self[module], str(reason)
        outer = [each for each in list(self.values()) if _is_within(status.name, each.name)]
        if any(each is not status and each.declined.endswith(why.removeprefix("it ")) for each in outer):
            self.report_if_listed(module, method, f"{LAYER_BY_LAYER}: {why}")
            raise Unsupported
        status.declined = why
        self.report(module, method, f"{LAYER_BY_LAYER}{', around its blocks' * bool(inner)}: {why}", True)
        raise reason
