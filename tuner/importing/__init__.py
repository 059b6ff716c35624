"""Results from elsewhere: bundles, llama-bench's output and tidy tables."""

from tuner.importing.storing import import_files

__all__ = ["import_files"]
