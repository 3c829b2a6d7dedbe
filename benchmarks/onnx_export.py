"""Export a model to ONNX with gpt2port and with optimum, and decode with both graphs in ONNX Runtime.

optimum needs transformers 4, so it is imported from GPT2PORT_TEST_FRAMEWORKS: see docs/development.md.
"""

import os
import statistics
import sys
import time
from functools import partial

from processes import (
    build_convert_command,
    build_parser,
    compare_commands,
    create_scratch_directory,
    measure_command,
    prepare_model,
    print_results,
    print_row,
    print_table_header,
    run_interleaved,
)

DECODING_SHAPES = [(1, 16), (1, 512), (8, 16)]  # the batch, and the prompt's length
NEW_TOKENS = 32


def build_optimum_command(source, output):
    """Return a command equivalent to `optimum-cli export onnx`, which validates the graph."""
    code = f"""
from optimum.exporters.onnx import main_export
from optimum.exporters.onnx.model_configs import GPT2OnnxConfig as config

config.NORMALIZED_CONFIG_CLASS = staticmethod(config.NORMALIZED_CONFIG_CLASS)  # Python 3.14 binds a partial as a method
main_export({str(source)!r}, {str(output)!r}, task="text-generation-with-past")
"""
    settings = [f"PYTHONPATH={os.environ['GPT2PORT_TEST_FRAMEWORKS']}", "USE_TF=0", "USE_FLAX=0", "HF_HUB_OFFLINE=1"]
    return ["env", *settings, sys.executable, "-c", code]


def time_decoding(session, batch_size, length):
    """Return the prefill seconds and the median seconds per new token."""
    import numpy as np

    ids = np.random.default_rng(0).integers(50000, size=(batch_size, length))
    past_inputs = [graph_input for graph_input in session.get_inputs() if graph_input.name.startswith("past")]
    cache = {
        graph_input.name: np.zeros((batch_size, graph_input.shape[1], 0, graph_input.shape[3]), np.float32)
        for graph_input in past_inputs
    }
    output_names, times = ["logits", *(name.replace("past_key_values", "present") for name in cache)], []
    for total in range(length, length + NEW_TOKENS + 1):
        positions = np.tile(np.arange(total - ids.shape[1], total), (batch_size, 1))
        feed = {"input_ids": ids, "attention_mask": np.ones((batch_size, total), np.int64), "position_ids": positions}
        start = time.perf_counter()
        logits, *present = session.run(output_names, feed | cache)
        times.append(time.perf_counter() - start)
        ids, cache = logits[:, -1:].argmax(-1), dict(zip(cache, present, strict=True))
    return times[0], statistics.median(times[1:])


def compare_graphs(gpt2port_export, optimum_export, rounds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one's idle threads slow the other
    sessions = {graph: onnxruntime.InferenceSession(graph, options) for graph in (gpt2port_export, optimum_export)}
    titles = [f"{step}: {graph}" for step in ("the prompt", "a new token") for graph in ("gpt2port", "optimum")]
    print_table_header("sequences", "tokens in the prompt", *titles)
    for batch_size, length in DECODING_SHAPES:
        candidates = {graph: partial(time_decoding, session, batch_size, length) for graph, session in sessions.items()}
        results = run_interleaved(candidates, rounds)
        medians = [statistics.median(run[step] for run in results[graph]) for step in (0, 1) for graph in sessions]
        print_row(batch_size, length, *(f"{seconds * 1e3:.1f} ms" for seconds in medians))


def main(size, runs):
    with create_scratch_directory() as work_directory:
        source, output = prepare_model(size, work_directory / "source", "--to", "hf"), work_directory / "out"
        gpt2port_export, optimum_export = (
            prepare_model(source, work_directory / "gpt2port-export", "--to", "onnx"),
            work_directory / "optimum-export",
        )
        measure_command(build_optimum_command(source, optimum_export))
        commands = {
            "`gpt2port convert --no-verify`": build_convert_command(source, output, "--to", "onnx", "--no-verify"),
            "`gpt2port convert`": build_convert_command(source, output, "--to", "onnx"),
            "optimum": build_optimum_command(source, output),
        }
        print_results(f"exporting {size}", compare_commands(commands, runs, [output]))
        compare_graphs(gpt2port_export / "onnx/model.onnx", optimum_export / "model.onnx", 2 * runs)


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "124M").parse_args()))
