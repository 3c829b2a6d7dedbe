"""save, doctor, infer and load_into's checks modify none of the user's state, not even temporarily."""

import functools
import gc
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

import classes
import gpt2port
import peers
from classes import Fused, Textbook, assert_logits_close, compute_logits, take_snapshot
from gpt2port.tensors.parallel import map_in_parallel, run_on_calling_thread
from models import TinyGPT2, randomize_parameters

THIS_MODULE = sys.modules[__name__]
MODEL = None  # as a notebook has it
RECORDED = []
CACHE = {}


@pytest.fixture(scope="module")
def tiny():
    """The comparison covers every id, so a small vocabulary saves forward passes."""
    return TinyGPT2(n_vocab=14, n_embd=16, n_layer=1)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    return tiny.save_hf(tmp_path_factory.mktemp("source"))


def run_read_only_functions(model, source):
    """Call each public function that runs `model` and must not modify it."""
    before = take_snapshot(model)
    assert gpt2port.doctor(model, source).ok
    assert gpt2port.infer(model)
    assert gpt2port.save(model, "out", to="hf", force=True).verified
    assert take_snapshot(model) == before


def assert_saved(model, ids):
    assert_logits_close(
        model, ids, compute_logits(peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("out"), ids)
    )


class CallbackModel(Textbook):
    """Its forward pass calls `self.action(self)` first."""

    def __init__(self, size, action, *faults):
        super().__init__(size, *faults)
        self.action = action
        randomize_parameters(self).train()

    def forward(self, ids):
        self.action(self)
        return super().forward(ids)


class Uncopied:
    """Wraps a function, uncopied. An object with `__del__` is a resource, which the private copy shares."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)

    def __del__(self):
        pass


def run_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# ---- The module


def test_another_thread_reads_an_unmodified_model_during_each_run(tiny, source):
    observed = []
    model = CallbackModel(tiny, Uncopied(lambda _: observed.append(run_in_thread(lambda: take_snapshot(model)))))
    run_read_only_functions(model, source)
    before = take_snapshot(model)
    gpt2port.load_into(model, source)
    assert len(observed) > 8 and all(state == before for state in observed)


@pytest.mark.parametrize("calls", range(3))
def test_keyboard_interrupt_leaves_the_model_and_torch_unchanged(tiny, calls):
    remaining_calls = iter(range(calls))

    def interrupt(_):
        if next(remaining_calls, None) is None:
            raise KeyboardInterrupt

    model = CallbackModel(tiny, Uncopied(interrupt))
    before = take_snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        gpt2port.save(model, "out.pth")
    assert take_snapshot(model) == before
    assert torch.is_grad_enabled() and not torch.overrides.has_torch_function([torch.ones(1)])


def test_two_threads_save_one_model(tiny):
    barrier = threading.Barrier(2, timeout=60)
    model = CallbackModel(tiny, lambda _: barrier.wait())
    before = take_snapshot(model)
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda path: gpt2port.save(model, path), ["a.pth", "b.safetensors"]))
    assert all(report.verified for report in reports) and take_snapshot(model) == before


def call_module(module, x):
    return module(x)


def call_through_global(x):
    return MODEL.final_norm(x)


Pair = namedtuple("Pair", "norm name")
REFERENCE_BUILDERS = {
    "closure": lambda model: lambda x: model.final_norm(x),
    "default": lambda model: lambda x, norm=model.final_norm: norm(x),
    "keyword default": lambda model: lambda x, *, norm=model.final_norm: norm(x),
    "bound method": lambda model: model.final_norm.forward,
    "method of the instance": lambda model: MethodType(call_module, model.final_norm),
    "partial": lambda model: functools.partial(call_module, model.final_norm),
    "decorated": lambda model: torch.no_grad()(model.final_norm.forward),
    "cached": lambda model: functools.lru_cache(model.final_norm.forward),
    "compiled": lambda model: torch.compile(lambda x: model.final_norm(x), backend=fail_compilation),
    "global": lambda model: lambda x: call_through_global(x),
    "weak reference": lambda model: lambda x, norm=weakref.ref(model.final_norm): norm()(x),  # noqa: B008
    "proxy": lambda model: weakref.proxy(model.final_norm),
    "containers": lambda model: lambda x, held={"a": [Pair(model.final_norm, "")]}: held["a"][0].norm(x),  # noqa: B008
    "not copied": lambda model: Uncopied(model.final_norm.forward),
}


def fail_compilation(graph, inputs):
    pytest.fail("the model was compiled")


class IndirectNorm(Textbook):
    def forward(self, ids):
        x = self.token_embedding(ids) + self.position_embedding.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.out(sum(call(x) for call in self.norm_calls) / len(self.norm_calls))


def test_code_that_references_the_original_runs_with_the_copys_weights(tiny, source, monkeypatch):
    model = randomize_parameters(IndirectNorm(tiny))
    monkeypatch.setattr(THIS_MODULE, "MODEL", model)
    model.norm_calls = [build_reference(model) for build_reference in REFERENCE_BUILDERS.values()]
    run_read_only_functions(model, source)
    gpt2port.load_into(model, source)
    model.norm_calls = [model.final_norm]
    tiny.assert_same_logits(model)


def test_a_method_that_names_the_global_model_runs_the_copy_in_eval_mode(tiny, source, monkeypatch):
    class UsesGlobal(Textbook):
        def forward(self, ids):
            MODEL.length = ids.shape[1]
            return Textbook.forward(MODEL, ids)  # its attention drops values in training mode

    monkeypatch.setattr(THIS_MODULE, "MODEL", randomize_parameters(UsesGlobal(tiny)).train())
    run_read_only_functions(MODEL, source)


class Settings(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


@dataclass(frozen=True, slots=True)
class Frozen:
    log: list


@dataclass
class Cache:
    log: list

    def __deepcopy__(self, memo):
        return self


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


STATES = {
    "tuple with its own __new__": (lambda: Point([], 2), lambda state: state[0].append(1)),
    "nested list": (lambda: [[[]]], lambda state: state[0][0].append(1)),
    "set": (set, lambda state: state.add(1)),
    "deque": (lambda: deque([0], 1), lambda state: state.append(1)),
    "ordered dict": (lambda: OrderedDict(a=1, b=2), lambda state: state.move_to_end("a")),
    "default dict": (lambda: defaultdict(list), lambda state: state["a"].append(1)),
    "dict read by attribute": (lambda: Settings(log=[]), lambda state: state.log.append(1)),
    "dict that is its own __dict__": (lambda: OwnDict(log=[]), lambda state: state.log.append(state["log"])),
    "namespace": (SimpleNamespace, lambda state: setattr(state, "a", 1)),
    "frozen dataclass": (lambda: Frozen([]), lambda state: state.log.append(1)),
    "object that refuses a copy": (lambda: Cache([]), lambda state: state.log.append(1)),
    "transformers config": (lambda: TinyGPT2().build_hf_model().config, lambda state: setattr(state, "n_ctx", 3)),
    "array": (lambda: np.zeros(3), lambda state: state.fill(1)),
    "tensor in a list": (lambda: [torch.zeros(3)], lambda state: state[0][1:].add_(1)),
    "generator": (torch.Generator, lambda state: state.manual_seed(5)),
}


def test_forward_modifies_only_the_copys_state(tiny, source):
    def modify_states(model):
        for name, (_, modify) in STATES.items():
            modify(model.states[name])

    def describe_states():
        return {
            name: state.initial_seed() if name == "generator" else repr(state) for name, state in model.states.items()
        }

    model = CallbackModel(tiny, modify_states)
    model.states = {name: build() for name, (build, _) in STATES.items()}
    before = describe_states()
    run_read_only_functions(model, source)
    assert describe_states() == before
    model(tiny.ids)
    assert [name for name, description in describe_states().items() if description == before[name]] == []


def test_hooks_and_class_attributes_record_nothing_in_probe_runs(tiny, source, monkeypatch):
    class Counting(Textbook):
        lengths = []  # noqa: RUF012

        def forward(self, ids):
            self.lengths.append(ids.shape[1])
            return super().forward(ids)

    monkeypatch.setattr(THIS_MODULE, "RECORDED", [])
    model, outputs, calls = randomize_parameters(Counting(tiny)), {}, 0

    def count_once(*_):
        nonlocal calls
        calls += 1
        handle.remove()

    handle = model.final_norm.register_forward_hook(count_once)
    model.token_embedding.register_forward_hook(lambda module, inputs, output: RECORDED.append(output))
    model.out.register_forward_hook(lambda module, inputs, output, keep=outputs.update: keep(out=output))
    run_read_only_functions(model, source)
    assert (Counting.lengths, RECORDED, outputs, calls) == ([], [], {}, 0)
    model(tiny.ids)
    assert (len(Counting.lengths), len(RECORDED), len(outputs), calls) == (1, 1, 1, 1)


class Memoizing(Textbook):
    def forward(self, ids):
        length = ids.shape[1]
        if length not in CACHE:
            CACHE[length] = self.position_embedding(torch.arange(length))
        x = self.token_embedding(ids) + CACHE[length]
        for block in self.blocks:
            x = block(x)
        return self.out(self.final_norm(x))


class Child(Memoizing):
    def forward(self, ids):
        return super().forward(ids)


class Grandchild(Child):
    def forward(self, ids):
        assert type(self) is Grandchild
        return super(Grandchild, self).forward(ids)  # noqa: UP008


@pytest.mark.parametrize("build_model", [Child, Grandchild])
def test_a_base_class_caches_nothing_from_probe_runs(tiny, source, build_model, monkeypatch):
    monkeypatch.setattr(THIS_MODULE, "CACHE", {})
    model = build_model(tiny)
    gpt2port.load_into(model, source)
    run_read_only_functions(model, source)
    assert not CACHE
    assert_logits_close(model, tiny.ids[:, :7], tiny.logits[:7])


class Recorder:
    def __call__(self, *_):
        RECORDED.append(1)

    def hook(self, *_):
        self.store()

    def store(self):
        RECORDED.append(1)

    def record_through_model(self, *_):
        MODEL.log.append(1)

    @property
    def log(self):
        return RECORDED

    @classmethod
    def record(cls):
        RECORDED.append(1)


class SlottedRecorder(Recorder):
    __slots__ = ("name",)

    def __call__(self, *arguments):
        super().__call__(*arguments)


RECORDER = Recorder()
HOOKS = {
    "callable object": Recorder(),
    "callable object with a base": SlottedRecorder(),
    "method that calls another": Recorder().hook,
    "method that names the model": lambda *_: RECORDER.record_through_model(),
    "property": lambda *_: RECORDER.log.append(1),
    "class method": lambda *_: RECORDER.record(),
}


def test_helper_objects_record_nothing_in_probe_runs(tiny, source, monkeypatch):
    model = randomize_parameters(Textbook(tiny))
    monkeypatch.setattr(THIS_MODULE, "RECORDED", [])
    monkeypatch.setattr(THIS_MODULE, "MODEL", model)
    model.log = RECORDED
    for hook in HOOKS.values():
        model.final_norm.register_forward_hook(hook)
    run_read_only_functions(model, source)
    assert RECORDED == []
    model(tiny.ids)
    assert len(RECORDED) == len(HOOKS)


def test_a_class_that_registers_its_subclasses_gets_none(tiny, source):
    subclasses = []

    class Registering:
        def __init_subclass__(cls):
            subclasses.append(cls)

        def __call__(self, _):
            pass

    run_read_only_functions(CallbackModel(tiny, Registering()), source)
    assert not subclasses


WRITES = {
    "index": lambda tensor: tensor.__setitem__(0, 1),
    "view": lambda tensor: tensor[:1].T.copy_(torch.ones(1)),
    "data": lambda tensor: tensor.data.__iadd__(1),
    "out": lambda tensor: torch.ones(tensor.shape[1], out=tensor[0]),
    "inplace": lambda tensor: F.hardtanh(tensor, 1, 2, inplace=True),
    "init": lambda tensor: nn.init.constant_(tensor, 1),
    "numpy": lambda tensor: tensor.numpy().fill(1),
    "aten": lambda tensor: torch.ops.aten.fill_.Scalar(tensor, 1),
}


@pytest.mark.parametrize("size", [4, 256])
def test_square_buffers_that_forward_writes_to(tiny, source, size):
    def write_buffers(model):
        for name, write in WRITES.items():
            buffer = model.get_buffer(f"{name}_scores")
            earlier_view = buffer[0]
            write(buffer)
            assert earlier_view[0] == buffer[0, 0] == 1, name

    model = CallbackModel(tiny, write_buffers)
    for name in WRITES:
        model.register_buffer(f"{name}_scores", torch.zeros(size, size), persistent=False)
    run_read_only_functions(model, source)


def test_weights_that_eval_or_forward_writes_to(tiny, source):
    class Merging(CallbackModel):
        def train(self, mode=True):
            self.extra_embedding.weight.data += 1  # as a LoRA layer merges itself
            return super().train(mode)

    model = CallbackModel(tiny, lambda self: self.extra_embedding(torch.arange(3)))
    model.extra_embedding = nn.Embedding(3, 4, max_norm=0.01)
    run_read_only_functions(model, source)
    model.__class__ = Merging
    run_read_only_functions(model, source)


def test_the_copy_shares_the_weights_and_masks_and_is_freed_without_gc():
    addresses, copies = [], []

    def record_copy(copy):
        addresses.append([tensor.data_ptr() for tensor in copy.state_dict().values()])
        copies.append(weakref.ref(copy.token_embedding.weight))

    model = CallbackModel(TinyGPT2(n_ctx=256, n_layer=1), Uncopied(record_copy))
    gc.disable()
    try:
        gpt2port.save(model, "out.pth")
        assert not any(reference() is not None for reference in copies)
    finally:
        gc.enable()
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] in addresses


def test_resources_are_neither_copied_nor_closed(tiny, source):
    class Logging(CallbackModel):
        def __del__(self):
            self.file.close()

    with Path("log").open("w") as file:
        model = Logging(tiny, lambda self: self.file.flush())
        model.file, model.lock, model.batches = file, threading.Lock(), (n for n in range(3))
        model.optimizer = torch.optim.AdamW(model.parameters())
        model.chain = functools.reduce(lambda inner, _: [inner], range(5000), [])
        run_read_only_functions(model, source)
        gc.collect()
        assert not file.closed


class Unchanged(nn.Module):
    def forward(self, weight):
        return weight + 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_parametrized_and_normed_weights(tiny, source):
    model = CallbackModel(tiny, lambda self: self.old(self.new(torch.ones(3))))
    model.old, model.new = (
        nn.utils.weight_norm(nn.Linear(3, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    )
    parametrize.register_parametrization(model.final_norm, "gamma", Unchanged())
    computed = model.old.weight
    with parametrize.cached():
        run_read_only_functions(model, source)
        assert model.old.weight is computed
        assert_saved(model, tiny.ids)


def test_nothing_is_compiled(tiny, source):
    class Decorated(Fused):
        attention = torch.compile(Fused.attention, backend=fail_compilation, fullgraph=True)

    model = randomize_parameters(Decorated(tiny))
    model.norm.compile(backend=fail_compilation)
    for layer in model.layers:
        layer["mlp"] = torch.compile(layer["mlp"], backend=fail_compilation)
    before = take_snapshot(model)
    assert gpt2port.doctor(model, source).ok and gpt2port.save(model, "out.pth").verified
    assert take_snapshot(model) == before


def test_compiled_code_of_a_base_class_runs_eagerly_and_is_still_compiled_afterwards(tiny, source):
    graphs = []

    class Base(Textbook):
        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
        def forward(self, ids):
            return super().forward(ids)

    class Derived(Base):
        def forward(self, ids):
            return super().forward(ids)

    run_read_only_functions(model := randomize_parameters(Derived(tiny)), source)
    assert not graphs
    assert_saved(model, tiny.ids)
    assert len(graphs) == 1


def test_infer_runs_no_state_dict_hook_on_the_original(tiny):
    model = Textbook(tiny)
    model.register_state_dict_pre_hook(lambda module, *_: module.eval())
    gpt2port.infer(model)
    assert model.training


# ---- torch's settings


def get_precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


def test_other_threads_keep_their_precision(tiny, source):
    observed, before = [], get_precisions()
    model = CallbackModel(tiny, Uncopied(lambda _: observed.append(run_in_thread(get_precisions))))
    with torch.backends.flags(fp32_precision="tf32"):
        during = get_precisions()
        gpt2port.load_into(model, source)
    assert set(observed) == {during} and "tf32" in during
    assert get_precisions() == before  # they still follow the general setting


def test_other_threads_keep_their_compiler(tiny, source):
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: ["compiled"])
    observed = []
    model = CallbackModel(tiny, Uncopied(lambda _: observed.append(run_in_thread(lambda: compiled(torch.ones(1))))))
    gpt2port.load_into(model, source)
    assert set(observed) == {"compiled"}


@pytest.mark.parametrize("fault", ["none", "dropout", "own dropout"])
def test_the_rng_sequence_of_other_threads_is_unchanged(tiny, source, fault):
    samples = []
    model = CallbackModel(tiny, Uncopied(lambda _: samples.append(run_in_thread(lambda: torch.rand(1)))), fault)
    torch.manual_seed(0)
    assert gpt2port.doctor(model, source).ok == (fault == "none")
    samples.append(torch.rand(1))
    torch.manual_seed(0)
    assert len(samples) > 2 and samples == [torch.rand(1) for _ in samples]


RANDOM_CALLS = {
    "manual_seed": lambda _: torch.manual_seed(0),
    "set_seed": lambda _: peers.require_module("transformers").set_seed(0),
    "trunc_normal_": lambda _: nn.init.trunc_normal_(torch.empty(3)),
    "Beta": lambda _: torch.distributions.Beta(1.0, 1.0).sample(),
    "Gamma": lambda _: torch.distributions.Gamma(1.0, 1.0).sample(),
    "Binomial": lambda _: torch.distributions.Binomial(9, torch.tensor(0.5)).sample(),
    "gumbel_softmax": lambda _: F.gumbel_softmax(torch.ones(3)),
    "a new layer": lambda _: nn.Linear(3, 3),
    "Python": lambda _: random.random(),
    "NumPy": lambda _: np.random.rand(),
}


def get_random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]


@pytest.mark.parametrize("draw", RANDOM_CALLS)
def test_forward_neither_advances_nor_seeds_the_users_generators(tiny, source, draw):
    model = CallbackModel(tiny, RANDOM_CALLS[draw])
    torch.manual_seed(5)
    before = get_random_states()
    run_read_only_functions(model, source)
    assert get_random_states() == before
    model.action(model)
    assert get_random_states() != before


class LowPrecisionMatmul(TorchFunctionMode):
    """What set_float32_matmul_precision("medium") does on a CPU that has bfloat16 units."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.strip("_") in ("matmul", "linear") and args[0].dtype == torch.float32:
            args = [args[0].bfloat16().float(), args[1].bfloat16().float(), *args[2:]]
        return func(*args, **kwargs or {})


@contextmanager
def set_temporarily(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "device": lambda: torch.device("meta"),
    "default device": lambda: set_temporarily(torch.set_default_device, "meta", None),
    "default dtype": lambda: set_temporarily(torch.set_default_dtype, torch.float64, torch.float32),
    "inference mode": torch.inference_mode,
    "low precision": LowPrecisionMatmul,
}
SETTING_GROUPS = [("autocast", "device", "inference mode"), ("default device", "default dtype", "low precision")]


@contextmanager
def apply_settings(names):
    with ExitStack() as exit_stack:
        for name in names:
            exit_stack.enter_context(SETTINGS[name]())
        yield


@pytest.mark.parametrize("settings", SETTING_GROUPS, ids=", ".join)
@pytest.mark.parametrize("build_model", [Textbook, classes.Builtin, TinyGPT2.build_hf_model])
def test_modules_under_the_callers_settings(tiny, source, build_model, settings):
    model = randomize_parameters(build_model(tiny), seed=3)
    with apply_settings(settings):
        gpt2port.load_into(model, source)
        run_read_only_functions(model, source)
    tiny.assert_same_logits(model)
    assert_saved(model, tiny.ids)


@pytest.mark.parametrize("settings", SETTING_GROUPS, ids=", ".join)
@pytest.mark.parametrize("zipped", [True, False])
def test_files_under_the_callers_settings(tiny, settings, zipped):
    torch.save(state := tiny.build_hf_model().state_dict(), "hf.pth", _use_new_zipfile_serialization=zipped)
    with apply_settings(settings):
        assert gpt2port.convert("hf.pth", "out.pth", n_head=4, from_layout="hf").verified
        model, state_dict = gpt2port.load("out.pth"), gpt2port.state_dict("hf.pth", "hf", n_head=4, from_layout="hf")
        changed = gpt2port.load("out.pth", num_classes=3, added_tokens=2)
    tiny.assert_same_logits(model)
    torch.testing.assert_close(state_dict, dict(state), atol=0, rtol=0)
    assert {(p.device.type, p.dtype) for p in changed.parameters()} == {("cpu", torch.float32)}


# ---- Devices


def test_a_device_is_called_from_the_callers_thread_only(tiny, source, monkeypatch):
    device, threads = classes.get_lazy_device(), set()

    def wrap_method(method):
        def record_thread(tensor, *arguments, **options):
            result = method(tensor, *arguments, **options)
            if device in (tensor.device.type, getattr(result, "device", tensor.device).type):
                threads.add(threading.current_thread())
            return result

        return record_thread

    model = Textbook(tiny).to(device)
    for name in ("to", "cpu", "detach"):
        monkeypatch.setattr(torch.Tensor, name, wrap_method(getattr(torch.Tensor, name)))
    gpt2port.state_dict(source, device=device)
    gpt2port.load_into(model, source)
    gpt2port.save(model, "out.pth")
    assert threads == {threading.current_thread()}
    tiny.assert_same_logits(gpt2port.load("out.pth"))


def test_nested_jobs_run_on_the_outermost_calling_thread():
    def run_inner_job(_):
        return run_on_calling_thread(threading.current_thread)

    assert (
        map_in_parallel(lambda _: map_in_parallel(run_inner_job, range(3)), range(3))
        == [[threading.current_thread()] * 3] * 3
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_on_the_calling_thread_leaves_no_job_waiting(error):
    def fail():
        raise error

    before = set(threading.enumerate())
    with pytest.raises(error):
        map_in_parallel(lambda _: run_on_calling_thread(fail), range(8))
    assert set(threading.enumerate()) <= before


@dataclass(frozen=True)
class Factor:
    value: float = 1.0

    def get_double(self):
        return 2 * self.value


class Name:
    def __init__(self, text):
        self.text = text


def test_copied_objects_still_compare_equal_and_serve_as_keys(tiny, source):
    name = Name("key")
    table = {name: 1.0, Factor(): 2.0}

    def assert_keys_match(model):
        assert model.factor == Factor() and table[model.factor] == model.factor.get_double()
        assert table[model.key] == 1.0

    model = randomize_parameters(CallbackModel(tiny, assert_keys_match))
    model.factor, model.key = Factor(), name
    run_read_only_functions(model, source)
