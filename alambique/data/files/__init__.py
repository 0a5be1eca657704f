"""Find data files, and turn their bytes into dicts."""
