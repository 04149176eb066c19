"""Reads the layouts that other tools write."""
