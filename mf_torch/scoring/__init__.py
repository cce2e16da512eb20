"""Scores of user-item pairs, and the top-k search over them. These take indices, not ids."""
