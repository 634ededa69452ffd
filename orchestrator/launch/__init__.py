"""Starting workers: in this process, on Ray, under SLURM, or as a job on a cluster."""
