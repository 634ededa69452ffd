"""Training on Ray: the child process that talks to it, the supervisor, and the workers."""
