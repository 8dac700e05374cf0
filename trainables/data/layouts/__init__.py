"""Dataset directory layouts. Each lists its files without opening any recording."""
