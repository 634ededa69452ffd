"""Hiding secrets in reports, logs and trackers. A secret is recognised by its name or by its form."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "(hidden)"

_MIN_SECRET_LENGTH = 6  # anything shorter would be found in ordinary words
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|pass(word|wd|phrase)|pwd|credentials?|authorization|cookies?|webhook)(_|$)"
    r"|(^|_)(api|access|private|account|licen[sc]e|auth|encryption|signing|openai|wandb)_?keys?(_|$)"
    r"|(^|_)(auth|pass|dsn|connection_string)$|(token|password|secret)$"
)
_MODEL_TERM = re.compile(
    r"(^|_)(pad|eos|bos|sos|eot|eod|eol|unk|oov|blank|null|mask|sep|cls|start|end|stop|special|image|audio|video|per)"
    r"_token$|(^|_)(forward|backward|first|second|single|multi|one|two|high|low|band)_pass$"
)
_SECRET_FORM = re.compile(
    r"(?<=://)[^/\s:@]*:[^\s@]+(?=@)|(?<=://)[^/\s]+(?=@)|(?<=\bBearer )[\w.~+/=-]{12,}"
    r"|\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|A[KS]IA[A-Z0-9]{16})"
)
_ASSIGNMENT = re.compile(r"(?i)((?:token|secret|password|key|signature|sig|credential)=)[^&\s\"']+")
_IN_A_URL = re.compile(r"(?<=://)\S+")


def is_secret(name: str) -> bool:
    """Whether a setting's or variable's name marks a secret: `hf_token` does, `pad_token` and `max_tokens` do not."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _MODEL_TERM.search(words)


class Secrets:
    """Hides the secrets of some settings and of this process's environment, which an error's message may repeat."""

    def __init__(self, *settings: Mapping[str, Any]) -> None:
        variables = {name: text for name, text in os.environ.items() if name != "PWD"}
        found = {text for values in (*settings, variables) for text in _secrets_in(values)}
        found |= {spelt[1:-1] for text in found for spelt in (repr(text), json.dumps(text, ensure_ascii=False))}
        self._texts = sorted((text for text in found if len(text) >= _MIN_SECRET_LENGTH), key=len, reverse=True)

    def redact(self, value: Any) -> Any:
        """Text, or settings of any depth, with `HIDDEN` in each secret's place."""
        if isinstance(value, Mapping):
            return {name: HIDDEN if _holds_secret(name, item) else self.redact(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(member) for member in value]
        if not isinstance(value, str):
            return value
        for text in self._texts:
            value = value.replace(text, HIDDEN)
        value = _IN_A_URL.sub(lambda url: _ASSIGNMENT.sub(rf"\1{HIDDEN}", url[0]), value)
        return _SECRET_FORM.sub(HIDDEN, value)


def _holds_secret(name: object, value: Any) -> bool:
    is_named = any(map(is_secret, [str(name), *str(name).split(".")]))  # a dotted key may lie within a secret
    return is_named and value is not None and not isinstance(value, bool)


def _secrets_in(value: Any, is_named: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _secrets_in(member, is_named or _holds_secret(name, member))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets_in(member, is_named)
    elif is_named and isinstance(value, str | int):
        yield str(value)
