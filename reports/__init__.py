"""Statistics, tables, figures and documents, built from plain results."""
