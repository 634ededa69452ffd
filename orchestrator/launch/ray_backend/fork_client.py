"""What Ray runs in place of Python: it has `fork_server` start the worker, and lives as long as that does.

It runs as a script, with nothing but the standard library on its path.
"""

import marshal
import os
import socket
import sys
from contextlib import suppress

SOCKET, FORK = "ORCHESTRATOR_FORK_SOCKET", "ORCHESTRATOR_FORK"


def is_turned_off() -> bool:
    return os.environ.get(FORK) == "0"


def main(arguments: list[str]) -> None:
    if SOCKET in os.environ and not is_turned_off():
        # The error means that the server has gone, or closed without taking the request.
        with suppress(ConnectionError, FileNotFoundError), socket.socket(socket.AF_UNIX) as server:
            server.connect(os.environ[SOCKET])
            socket.send_fds(server, [b"."], [0, 1, 2])
            # As bytes, since this isolated Python may have chosen another encoding than the server.
            request = list(map(os.fsencode, arguments)), dict(os.environb), os.getcwdb()  # noqa: PTH109
            server.sendall(marshal.dumps(request))
            server.recv(1)
            return
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
