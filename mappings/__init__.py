"""The built-in tables, shipped as package data."""
