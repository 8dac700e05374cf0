"""Metrics: reference-based, model-based and user-defined."""
