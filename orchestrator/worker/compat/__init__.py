"""Every private name of pytest and its plugins that a worker uses."""
