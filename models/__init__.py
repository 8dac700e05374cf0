"""Torch modules and their settings."""
