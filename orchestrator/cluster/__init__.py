"""Starts or connects to Ray, and describes and checks its nodes."""
