"""Exports a checkpoint: the plan of its tensors, its sidecar files, and their destination."""
