"""Reads pretrained checkpoints, and loads lip front end weights."""
