"""A cluster starts seven Pythons for each group of workers, and collections would take a fifth of their imports."""

import gc

gc.set_threshold(100_000)
