"""The two float64 runs: torch code and JAX code, each repeated in float64 without being changed."""
