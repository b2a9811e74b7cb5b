"""Which tests a cell has, which of them this run wants, and in what units."""
