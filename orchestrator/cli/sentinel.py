"""A script that watches the command from outside, for when compiled code keeps Python from running any of ours.

It has nothing but the standard library on its path. It reads the number of each signal that the command gets, and a
byte now and then while the command's threads can run.
"""

import math
import os
import select
import signal
import sys
import time

ALIVE, DEBUGGING = 0, 255
SHOW_STACK = signal.SIGURG  # ignored by default


def watch(command: int, limit: float, grace_seconds: float, echo_seconds: float, insisting: list[int]) -> None:
    asked_at = kill_at = math.inf
    silent_seconds = 0  # counted, since the clock would count the time after Ctrl-Z too
    while time.monotonic() < kill_at:
        if not select.select([0], [], [], 1)[0]:
            silent_seconds += 1
            if silent_seconds == math.ceil(limit) + 1 and limit:
                _show(command, "This command has been in one call for resources.hang_timeout. Ctrl-C twice ends it.")
            continue
        if not (received := os.read(0, 1)):
            return
        now, silent_seconds = time.monotonic(), 0
        if received[0] == DEBUGGING:
            asked_at = kill_at = math.inf
        elif received[0] in insisting:
            asked_at = min(asked_at, now)
            if now - asked_at > echo_seconds:
                kill_at = min(kill_at, now + grace_seconds)
    try:
        _show(command, f"This command has not stopped within {grace_seconds:g} seconds, so it is killed.")
        time.sleep(0.5)
    finally:
        os.kill(command, signal.SIGKILL)


def _show(command: int, message: str) -> None:
    print(message, "It is here:", file=sys.stderr, flush=True)
    os.kill(command, SHOW_STACK)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), list(map(int, sys.argv[5:])))
