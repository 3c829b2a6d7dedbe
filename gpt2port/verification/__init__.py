"""The checks behind the word "verified"."""
