"""Figures and pages, from tables and arrays."""
