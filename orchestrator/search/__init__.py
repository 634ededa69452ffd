"""What a search tries next, and what it concludes. Nothing here trains."""
