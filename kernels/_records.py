"""The structs of ``records.h`` as ctypes classes, so that both languages use one list of names."""

import ctypes
import re
from importlib import resources
from typing import Any

_HEADER = (resources.files(__package__) / "records.h").read_text(encoding="utf-8")
_CODE = re.sub(r"//.*", "", _HEADER)
_NUMBERS = {"long long": ctypes.c_int64, "double": ctypes.c_double}


def _body(kind: str, name: str) -> str:
    (body,) = re.findall(rf"{kind} {name} \{{(.*?)\}};", _CODE, re.DOTALL)
    return str(body)


def record(name: str) -> Any:
    """Return the class of ``struct name``. It has no attributes but the struct's fields."""
    declarations = re.findall(r"\s*(.+) (\w+);", _body("struct", name))
    fields = [
        (field, ctypes.c_void_p if kind.endswith("*") else _NUMBERS[kind])
        for kind, field in declarations
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def numbering(name: str) -> dict[str, int]:
    """Return the values of ``enum name``."""
    return {member: i for i, member in enumerate(re.findall(r"\w+", _body("enum", name)))}
