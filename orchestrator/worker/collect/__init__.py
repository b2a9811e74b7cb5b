"""Find a suite's tests, and decide in which order they may be handed out."""
