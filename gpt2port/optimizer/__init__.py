"""Adam's state: reading it from a source, planning it for a target, and writing it into an output."""
