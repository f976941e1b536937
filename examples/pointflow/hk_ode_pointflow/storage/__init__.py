"""Runs on disk, and the files of other programs that can become runs."""
