"""Build local source trees."""
