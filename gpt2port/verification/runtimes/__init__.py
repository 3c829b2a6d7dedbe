"""The programs that `--prove` runs. Each module is imported only when its program is used."""
