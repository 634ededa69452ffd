"""The ways a command ends other than by finishing."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Fix(NamedTuple):
    """Settings, by dotted key, that get round an error. `init` writes them and shows the note."""

    settings: dict[str, Any]
    note: str


class InputError(ValueError):
    """A config, file or request cannot be used. The message gives the place, the cause and the way out.

    `key` names the setting at fault, so that its file and line can be put before the message.
    """

    def __init__(self, message: str, *, key: str | None = None, fix: Fix | None = None) -> None:
        super().__init__(message)
        self.key, self.fix = key, fix

    @property
    def _render_traceback_(self) -> Callable[[], list[str]]:
        """IPython shows this in place of our frames. An error in the user's code keeps its traceback."""
        if self.__cause__ is not None:
            raise AttributeError
        return lambda: [f"InputError: {self}"]


class TrainingError(RuntimeError):
    """Training started and could not finish."""

    result: object = None
    """What `result.json` now holds, where there is one."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. The same call resumes it."""

    result: object = None

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def _render_traceback_(self) -> list[str]:
        return ["KeyboardInterrupt: stopped. Run the cell again to resume."]


def cannot_shard(cause: str, way_out: str | None = None, instead: str = "optimizer") -> InputError:
    """The refusal of what would go wrong with sharded weights, or with a sharded optimizer."""
    what = "the model" if instead == "optimizer" else "the optimizer"
    advice = f"{way_out}, or set it to {instead}" if way_out else f"Set it to {instead}"
    return InputError(f"training.sharding cannot shard {what}: {cause}. {advice}.", key="training.sharding")


def not_reproducible(cause: str, way_out: str) -> InputError:
    """The refusal of something that `training.reproducible` cannot make equal."""
    key = "training.reproducible"
    return InputError(f"{key} cannot hold, since {cause}. {way_out}, or set it to false.", key=key)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean x?" for the closest choice, or nothing where none is close."""
    return "" if (meant := closest(word, choices)) is None else f" Did you mean {meant}?"


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that is most like the word, whatever their letter case. `cutoff` is the least likeness, up to 1."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, 1, cutoff)
    return by_lower_case[close[0]] if close else None


Failure = InputError | TrainingError
"""What one process tells another of a failure. A task's own exception is text inside, as its class may not import."""
