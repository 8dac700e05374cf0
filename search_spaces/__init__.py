"""The study file: its schema, search distributions and ablation designs."""
