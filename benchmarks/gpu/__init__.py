"""The parts of gpu_acceptance.py, gpu_learning.py and gpu_speed.py."""
