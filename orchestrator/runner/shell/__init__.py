"""Carry out the state machine's actions, with real processes, clocks and files."""
