"""A folder per operator: `api.py`, `reference.py`, and launchers and kernels for each back end."""
