"""Loads trained models, and separates files with them."""
