"""From rows as they were read to a solver's input: the matrix, its split and its features."""
