"""Interaction data: the CSR matrix, ids, times, deduplication and hash-based randomness."""
