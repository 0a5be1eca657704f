"""Turn the dicts of data files into documents and examples."""
