"""Timings and quality figures. docs/speed.md has the commands and the results."""
