"""Samples scenes, and renders them into examples."""
