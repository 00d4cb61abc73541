"""Finds what each line of a function reads and writes, from its bytecode.

It is checked on Python 3.11, 3.12 and 3.15.
"""

import dis
import functools
import operator
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_NAMED_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATING_CALLS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "fill", "setattr"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate", "heappush", "heappop"),
}
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "==": operator.eq, "!=": operator.ne}
_REFLECTION = {"getattr", "hasattr", "vars", "globals", "__dict__", "attrgetter", "asdict", "astuple"}


@dataclass
class Path:
    """Describes a variable and the attributes that are read from it in turn, as in `config.audio.gain`."""

    names: list[str]
    is_global: bool
    offset: int
    key: str | None = None  # the string that the value is then subscripted with
    comparison: tuple[str, Any] | None = None  # the operator and the number that it is then compared with
    if_false: int = 0  # the jump target if the value or the comparison is false, as in `self.training and ...`

    def is_false(self, value: Any) -> bool:
        if self.comparison is None:
            return value is None or (type(value) in (bool, int, float) and not value)
        return type(value) in (bool, int, float) and not _COMPARISONS[self.comparison[0]](value, self.comparison[1])


@dataclass
class Line:
    paths: list[Path] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # attribute names, and strings that `getattr` may be given
    imports: list[str] = field(default_factory=list)
    stored: set[str] = field(default_factory=set)  # the attributes, global variables and closure cells that it assigns
    mutates: bool = False  # whether it may change a container or an array
    reflects: bool = False  # whether it may read attributes whose names it computes


@functools.lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines, path, constant = defaultdict[int | None, Line](Line), None, None
    for each in dis.get_instructions(code):
        operation, name = each.opname, each.argval
        line = lines[each.positions and each.positions.lineno]
        if operation in ("EXTENDED_ARG", "TO_BOOL", "COPY"):
            continue
        if operation in (*_ATTRIBUTE_LOADS, "LOAD_CONST"):
            line.attributes |= {each for each in (name if isinstance(name, tuple) else [name]) if isinstance(each, str)}
        if operation in _ATTRIBUTE_LOADS or operation == "LOAD_GLOBAL":
            line.mutates |= name in _MUTATING_CALLS
            line.reflects |= name in _REFLECTION
        line.mutates |= operation in _ITEM_STORES or (operation == "BINARY_OP" and each.argrepr.endswith("="))
        line.stored |= {name} if operation in _NAMED_STORES else set()
        line.imports += [name] * (operation == "IMPORT_NAME")

        if path and constant is None and not (path.key or path.comparison):
            if operation in _ATTRIBUTE_LOADS[:2]:
                path.names.append(name)
                continue
            if operation in ("LOAD_CONST", "LOAD_SMALL_INT") and type(name) in (str, int, float):
                constant = name
                continue
        if path and isinstance(constant, str) and (operation == "BINARY_SUBSCR" or each.argrepr == "[]"):
            path.key, constant = constant, None
            continue
        if path and isinstance(constant, int | float) and operation == "COMPARE_OP" and name in _COMPARISONS:
            path.comparison, constant = (name, constant), None
            continue
        if path and constant is None and "JUMP" in operation and "IF_FALSE" in operation:
            path.if_false = name
        path = constant = None
        if "LOAD_FAST" in operation or operation in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"):
            for variable in name if isinstance(name, tuple) else [name]:  # one instruction may load two
                line.paths.append(path := Path([variable], operation in ("LOAD_GLOBAL", "LOAD_NAME"), each.offset))
    return dict(lines)
