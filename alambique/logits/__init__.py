"""Distil a teacher's logits into a student."""
