"""TF-GridNet (Wang et al., 2023), in parts that both CF-AVSS stages assemble."""
