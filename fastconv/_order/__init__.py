"""Filters that pick one value from each window by its order: extremes and ranks."""
