"""Introspection of users' GPT-2 classes, for `load_into`, `save`, `doctor` and `infer`.

Names and shapes do not determine a model's head count or hyperparameters, or which third of a matrix is the query.
So each of the four functions probes the model (probe.py, measurement.py):

1. Bind. Find the parameters that hold each of GPT-2's variables: by name if a table matches (binding.py), and otherwise
   by shape and order of use (layout_inference.py, blocks.py, attention_layout.py).
2. Trace. Run a private copy of the model (execution.py, private_copy.py, tensor_guard.py) on random weights
   (probe_weights.py), and record every value of shape [T, C] that it computes (trace.py).
3. Replay. Measure the first block's input (embedding.py). Then compute GPT-2 in NumPy, one stage at a time, and look up
   each result in the trace (replay.py). If it is absent, try that stage's other variants (stage_variants.py,
   attention_variants.py). The matches give the config (config_estimation.py) and the findings (findings.py).

docs/architecture.md has an example. logit_comparison.py and long_sequence.py then compare the whole context.
equivalent.py folds a difference in the code into the weights, where that is exact. user_model.py unwraps torch's
wrappers, base_model_view.py LoRA adapters, and effective_weights.py pruning, parametrizations and quantized tensors.
load_source.py opens the source of `load_into` (load_plan.py) and of `doctor` (diagnosis.py). saving.py describes a
model so that `convert` can write it.
"""
