"""Binds layers and sites to kernels, runs them, and repeats their launches. It knows no diffusers."""
