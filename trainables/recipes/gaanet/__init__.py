"""The `gaanet` recipe."""
