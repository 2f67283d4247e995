"""The parts of `adapt`."""
