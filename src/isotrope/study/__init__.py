"""Grids of paired runs, and the statistics on them."""
