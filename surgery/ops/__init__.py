"""The operations: for each a signature, a PyTorch reference, and the launch of its kernel."""
