"""Which column of a table has which role, and how its cells are parsed."""
