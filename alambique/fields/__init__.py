"""The field student: it learns how each field of an answer is made, and has a head for each."""
