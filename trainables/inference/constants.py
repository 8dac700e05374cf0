"""Chunk length limits. The command line imports these without NumPy."""

DEFAULT_CHUNK_SECONDS = 6.0
MIN_CHUNK_SECONDS, MAX_CHUNK_SECONDS = 2, 600
