"""The model itself: its schema, config, settings, reference forward pass and releases."""
