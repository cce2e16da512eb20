"""Linear algebra on threads, which training and updates share."""
