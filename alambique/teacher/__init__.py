"""Have a teacher answer rows, and keep what it was paid for."""
