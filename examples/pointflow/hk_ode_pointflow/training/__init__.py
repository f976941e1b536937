"""Training a run. `run.py` starts or resumes one, and calls the rest."""
