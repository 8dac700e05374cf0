"""Persistence in a work directory or on S3. It does not import torch."""
