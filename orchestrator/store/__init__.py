"""What a run or a search keeps in its folder."""
