"""Fast paths for the CPU and the compiler, and frozen weights that take less memory."""
