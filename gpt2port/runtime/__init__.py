"""The bundled model, and decoding. Nothing is imported here, so that `--help` does not pay for torch."""
