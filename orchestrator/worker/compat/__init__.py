"""Every private name of pytest, its plugins and the CUDA libraries that a worker uses."""
