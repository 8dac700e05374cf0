"""Synchronizes the store to MLflow, and reads results back. No other package imports MLflow."""
