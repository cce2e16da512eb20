"""Ways to fit the model, one a file."""
