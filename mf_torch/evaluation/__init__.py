"""Metrics and baselines over row indices, shared by training and `evaluate`."""
