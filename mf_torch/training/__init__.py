"""The training loop, with its inputs and outputs."""
