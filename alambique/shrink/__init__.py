"""Cut a model in depth and width."""
