"""Threads, processes, and the cores and memory that they may use."""
