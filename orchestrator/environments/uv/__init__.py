"""Run uv, and find or fetch interpreters."""
