"""The kinds of model that `distill` can make, behind one protocol."""
