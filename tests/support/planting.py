"""Planting a fault in the product's code, to see that a test finds it."""

import inspect
import pkgutil
from contextlib import contextmanager
from pathlib import Path
from types import CodeType


@contextmanager
def planted(name, sound, faulty):
    """In here, the function `module:qualified.name` runs as if its source had `faulty` in place of `sound`."""
    function = inspect.unwrap(pkgutil.resolve_name(name))
    original, body = function.__code__, inspect.getsource(function)
    assert body.count(sound) == 1, f"{name} has changed. Plant this fault anew."
    source = Path(original.co_filename).read_text().replace(body, body.replace(sound, faulty))
    codes = _codes_in(compile(source, original.co_filename, "exec"))
    function.__code__ = next(code for code in codes if code.co_qualname == original.co_qualname)
    try:
        yield
    finally:
        function.__code__ = original


def _codes_in(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)
