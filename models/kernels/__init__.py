"""Triton operators for GPUs.

Import them where they are called, since Triton exists only on Linux. Its language is not typed as
Python is, so each module turns off the pyright rules that its kernels break.
"""
