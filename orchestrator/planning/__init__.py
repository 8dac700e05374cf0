"""A study's searches, variants and tables."""
