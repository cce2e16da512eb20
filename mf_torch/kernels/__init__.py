"""Compiled free functions over arrays. They import nothing from the rest of the package."""
