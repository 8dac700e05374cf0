"""Converts one configuration into content-addressed stages."""
