"""Measures the size and the speed of models and trainings."""
