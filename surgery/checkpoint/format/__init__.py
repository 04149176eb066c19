"""The re-packed format: its config, contents, checksums and validation."""
