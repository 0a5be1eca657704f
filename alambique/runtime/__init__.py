"""What a release runs on. These files are copied into releases, so they import nothing else of Alambique."""
