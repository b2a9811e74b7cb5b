"""Build local source trees into wheels, and tell when a wheel is stale."""
