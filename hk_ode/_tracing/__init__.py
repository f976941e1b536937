"""From a user's Haiku functions to the pure functions that a solver calls, and their cache."""
