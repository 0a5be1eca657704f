"""Turn documents and examples into batches of tokens."""
