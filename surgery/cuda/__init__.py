"""Compiles, loads, launches and records kernels. Nothing here knows what they compute."""
