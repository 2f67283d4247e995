"""The best model for a new clinic, in one call and without its labels."""

from dermadapt.workflows.adapt.command import FILES, Adaptation, adapt

__all__ = ["FILES", "Adaptation", "adapt"]
