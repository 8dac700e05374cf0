"""Slurm: its commands, the files of a submitted job, and Ray across an allocation."""
