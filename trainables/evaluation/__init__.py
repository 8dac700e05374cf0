"""Validation, test scores and audio samples."""
