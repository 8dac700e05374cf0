"""Recipes, training, evaluation, metrics and data. This package does not import Ray or MLflow."""

from .common.scalars import log_scalar

__all__ = ["log_scalar"]
