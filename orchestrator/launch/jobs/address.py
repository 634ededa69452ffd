"""The address of a Ray dashboard. This is apart from the client, so that a bad one is refused before Ray's import."""

import os
import re
from urllib.parse import urlsplit

from orchestrator.errors import InputError

ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")  # in Ray's own order
DASHBOARD_PORT = 8265


def dashboard_address(flag: str | None) -> str:
    """The dashboard's URL. The flag overrides the variables, although Ray's own client has it the other way round."""
    sources = {"--address": flag} | {name: os.environ.get(name) for name in ADDRESS_VARIABLES}
    source, given = next(((source, text.strip()) for source, text in sources.items() if text), (None, ""))
    if source is None:
        raise InputError(f"Say which cluster: give --address http://HEAD:{DASHBOARD_PORT}, or set RAY_ADDRESS.")
    url = (given if "://" in given else f"http://{given}").rstrip("/")
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or given in ("auto", "local"):
        raise InputError(
            f"{source}: {without_secrets(given)} is not the address of a Ray dashboard. "
            f"Give --address http://HEAD:{DASHBOARD_PORT}."
        )
    return url


def without_secrets(text: str) -> str:
    """The text without the user and password of each URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
