"""Less work for the garbage collector, which would take a quarter of the time of a process that has imported torch."""

import gc


def collect_seldom():
    gc.set_threshold(100_000)


def collect_and_freeze():
    """What is left is mostly modules, and no later collection goes through it again."""
    gc.collect()
    gc.freeze()
