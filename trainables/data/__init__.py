"""Indexes datasets, and simulates batches of mixtures from them."""
