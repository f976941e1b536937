"""Runs on disk, and the import of other programs' checkpoints."""
