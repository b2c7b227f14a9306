"""`python -m benchmarks` times steps and ops; `python -m benchmarks.compare_optax` counts matches."""
