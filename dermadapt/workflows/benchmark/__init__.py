"""Runs methods x targets x folds x seeds, and reports on them."""

from dermadapt.workflows.benchmark.command import Benchmark, benchmark

__all__ = ["Benchmark", "benchmark"]
