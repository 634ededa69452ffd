"""Ports for servers that bind them only seconds after they are chosen."""

import os
import socket
from contextlib import suppress
from itertools import cycle

# Below 32,768, from where Linux gives ports to any socket that asks. Each of pytest's processes has a range of its own.
_FIRST = 3000 + 200 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 15)
_PORTS = cycle(range(_FIRST, _FIRST + 200))


def free_port(host="127.0.0.1"):
    for _ in range(200):
        with suppress(OSError), socket.create_server((host, port := next(_PORTS))):
            return port
    raise OSError(f"No port from {_FIRST} on is free on {host}.")
