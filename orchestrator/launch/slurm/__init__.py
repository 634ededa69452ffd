"""The tasks of one `srun` as one run: task 0 is its driver, and each host's first task hosts a Ray node."""
