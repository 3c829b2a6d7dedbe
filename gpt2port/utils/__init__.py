"""Helpers that do not depend on any model: files, terminal output, argument validation and limits."""
