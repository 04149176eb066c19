"""`surgery generate`: from a checkpoint and a prompt to a picture or a video, with any stock pipeline."""
