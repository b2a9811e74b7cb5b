"""What belongs to a cell's whole pytest session, though several processes share it."""
