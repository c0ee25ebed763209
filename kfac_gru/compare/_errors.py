"""Errors that the user can fix, which the commands print as one line."""

from importlib import import_module


class SetupError(ValueError):
    """An input, option or installed package rules the comparison out."""


def require(extra: str, *modules: str) -> None:
    """Import optional `modules`, or name the `extra` that installs them."""
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise SetupError(
                f"cannot import {module}; it comes with the '{extra}' extra: "
                f'run pip install ".[{extra}]" in the kfac-gru source folder'
            ) from error
