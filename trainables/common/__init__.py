"""Utilities that depend on no other part of this package."""
