"""Describe a task without torch: its examples, the shape of its answers, its split and its metric."""
