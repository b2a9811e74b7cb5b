"""The trials of `orchestrator races`, inside a cell."""
