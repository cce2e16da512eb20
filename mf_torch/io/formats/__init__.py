"""One `Table` class for each file format."""
