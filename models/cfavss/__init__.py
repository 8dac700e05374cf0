"""The two stages of CF-AVSS (Luo et al., arXiv 2610.21773)."""
