"""Terminal output: plans, progress and status."""
