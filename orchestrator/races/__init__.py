"""Look for races with a suite's own tests. The trials themselves run in `worker/races/`."""
