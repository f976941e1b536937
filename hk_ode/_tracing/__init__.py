"""Turns the user's Haiku functions into pure functions for a solver, and caches the programs."""
