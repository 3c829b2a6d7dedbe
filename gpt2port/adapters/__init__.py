"""Merges a LoRA adapter into the `Checkpoint` of its base model.

`split_adapter` separates a source into an `Adapter` and its base, which is then loaded like any other model.
`merge_adapter` adds the updates to that checkpoint. `merge_lora`, in lora_math.py, computes W + scale * B @ A.
"""
