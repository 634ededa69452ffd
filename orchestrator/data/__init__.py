"""Reading data files, and choosing and fetching the examples of each step."""
