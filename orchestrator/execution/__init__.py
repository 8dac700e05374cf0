"""Runs stages on long-lived Ray Train workers, and trials under Ray Tune."""
