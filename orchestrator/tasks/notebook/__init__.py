"""A notebook's or a script's classes as files, for the workers and for the run's folder.

Classes and functions are kept as source, which any later Python reads and which can be compared and mended.
A pickle of their bytecode holds for one version of Python, so it is the last resort.
"""
