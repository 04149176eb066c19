"""One file per op: its PyTorch reference, its launch and its registration."""
