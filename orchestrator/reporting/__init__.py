"""What the user sees of a run: the console, the log, trackers and the report."""
