"""Whole jobs, each the Python function behind a command."""
