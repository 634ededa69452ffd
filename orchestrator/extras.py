"""Packages that only some features need."""

from importlib.util import find_spec

from orchestrator.errors import InputError

_INSTALLED_AS = {"PIL": "pillow"}


def require(feature: str, *modules: str, key: str | None = None) -> None:
    """Call this before importing them, so that a missing one gives the install command."""
    if missing := [_INSTALLED_AS.get(module, module) for module in modules if find_spec(module) is None]:
        raise InputError(f"{feature} needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}", key=key)
