"""`surgery generate` and `surgery warm`: from a checkpoint to pixels, with any stock pipeline."""
