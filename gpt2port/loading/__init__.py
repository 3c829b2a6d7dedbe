"""Loads a source into a `Checkpoint`. gpt2port/source_loader.py runs the steps, in this order:

1. locate.py finds the weights file and reads its header. For a LoRA adapter, the next steps load its base.
2. detect_layout.py matches the tensors to a layout.
3. resolve_config.py merges the saved configs, and validate_config.py checks the result.
4. resolve_settings.py collects the generation settings, labels and dropout rates.
5. find_tokenizer.py finds the tokenizer.
6. gpt2port/adapters merges the adapter, if there is one.
7. read_values.py reads what only the tensor values show.

build_checkpoint.py runs steps 2 to 5, which read no tensor values.
"""
