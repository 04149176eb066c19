"""Runs a re-packed checkpoint inside stock diffusers models."""
