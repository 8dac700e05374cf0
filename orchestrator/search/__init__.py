"""The search space, the objective, trial state, samplers, and the promotion of paused trials."""
