"""CF-AVSS: a coarse training, a refining one, and the fusion of their estimates."""
