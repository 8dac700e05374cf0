"""Validates, splits and fingerprints the files of a study's datasets."""
