"""Decoding with a CUDA graph, which launches all kernels of a step with one call from Python."""

import collections
import threading
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from gpt2port.runtime.decoders import CachedDecoder
from gpt2port.runtime.kernels import Kernels
from gpt2port.runtime.kv_cache import StepAttention
from gpt2port.runtime.model import GPTModel


class GraphDecoder(CachedDecoder):
    """Gives every step a static shape: one token per cache slot, with masked attention over the entire KV cache.

    On devices other than CUDA, the same step runs without a graph, so it can be tested on any machine.
    """

    def __init__(self, model: GPTModel, kernels: Kernels, context_size: int, slot_count: int, max_length: int) -> None:
        super().__init__(model, kernels, context_size, slot_count, max_length)
        self.static_inputs = torch.zeros(2, slot_count, dtype=torch.long, device=self.device)
        self.graph: _CapturedGraph | None = None

    def close(self) -> None:
        if self.graph:
            self.graph.close()

    def _run_step(self, ids: list[int], positions: list[int]) -> Tensor:
        idle_count = len(self.kv_cache.slot_ids) - len(ids)
        # Idle slots receive a token at position 0, which invalidates their contents.
        self.kv_cache.slot_ids[len(ids) :] = [[] for _ in range(idle_count)]
        self.static_inputs.copy_(torch.tensor([ids + [0] * idle_count, positions + [0] * idle_count]))
        if self.static_inputs.is_cuda and self.graph is None:
            self.graph = _CapturedGraph(self.device)  # assigned first, so that it is closed even if capture fails
            self.graph.capture(self._run_static_step)
        return (self.graph.replay() if self.graph else self._run_static_step())[: len(ids)]

    def _run_static_step(self) -> Tensor:
        idx, positions = self.static_inputs[:, :, None]
        return self.run_model(idx, positions, StepAttention(self.kv_cache, positions, self.kv_cache.max_length))


class _CapturedGraph:
    lock = threading.Lock()  # torch captures or frees one graph at a time
    # cuBLAS has one workspace per stream. Each graph needs its own stream, since some torch versions free that
    # workspace with the graph. Streams are pooled, since other versions never free it.
    free_streams: ClassVar[dict[torch.device, list[torch.cuda.Stream]]] = collections.defaultdict(list)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with self.lock, torch.cuda.device(device):
            pool = self.free_streams[device]
            self.stream = pool.pop() if pool else torch.cuda.Stream()
            self.graph = torch.cuda.CUDAGraph()

    def capture(self, run_step: Callable[[], Tensor]) -> None:
        with self.lock, torch.cuda.device(self.device):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                # Warm up: libraries initialize on a stream's first use, which cannot be captured. A step is idempotent.
                run_step()
                # "thread_local" lets a data loader's thread keep pinning memory.
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.static_output = run_step()
            torch.cuda.current_stream().wait_stream(self.stream)

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.static_output

    def close(self) -> None:
        """Free the graph now. The garbage collector could free it during another capture, and invalidate that."""
        with self.lock:
            for stream in (self.stream, torch.cuda.current_stream(self.device)):
                stream.synchronize()  # after an error, a step may still be running
            self.graph.reset()  # an exception's traceback may keep the object alive
            del self.graph
            self.free_streams[self.device].append(self.stream)
