"""Bytes, folders and the Hub."""
