"""The parts of `benchmark`: its config, its runs and their identities, and where they execute."""
