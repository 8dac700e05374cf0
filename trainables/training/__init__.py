"""The trainer, and the ways in which it executes a step."""
