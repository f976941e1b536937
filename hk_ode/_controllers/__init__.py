"""Step-size controllers: where each step ends, and whether it is accepted."""
