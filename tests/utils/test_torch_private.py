"""Each private torch API still behaves as gpt2port expects, and only one module uses such APIs."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from gpt2port.utils import torch_private as private


@pytest.mark.quick
def test_module_dicts_back_its_attributes():
    module = nn.Sequential(nn.BatchNorm1d(2))
    norm = module[0]
    assert private.get_own_children(module) == {"0": norm}
    private.get_own_parameters(norm)["weight"] = weight = torch.ones(2)
    private.get_own_buffers(norm)["running_mean"] = mean = torch.ones(2)
    assert norm.weight is weight
    assert norm.running_mean is mean


@pytest.mark.quick
def test_a_pruning_hook_names_its_tensor():
    (hook,) = private.get_forward_pre_hooks(prune.identity(nn.Linear(2, 2), "bias"))
    assert private.get_pruned_name(hook) == "bias"


@pytest.mark.quick
def test_only_a_subclass_that_intercepts_operators_has_torch_dispatch():
    class DispatchingTensor(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    assert private.has_torch_dispatch(torch.Tensor._make_wrapper_subclass(DispatchingTensor, (2,)))
    assert not private.has_torch_dispatch(nn.Parameter(torch.ones(2)))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_forward_hooks_are_detected(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}")(lambda *_: None):
        assert private.has_forward_hooks(module)
    with getattr(nn.modules.module, f"register_module_{kind}")(lambda *_: None):
        assert private.has_global_forward_hooks()
    assert not private.has_forward_hooks(module)
    assert not private.has_global_forward_hooks()


@pytest.mark.quick
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_backward_hooks_are_detected(register):
    module = nn.Identity()
    with getattr(module, register)(lambda *_: None):
        assert private.has_backward_hooks(module)
    assert not private.has_backward_hooks(module)


@pytest.mark.quick
def test_saved_tensor_hooks_are_detected():
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()
    assert not private.has_saved_tensor_hooks()


@pytest.mark.quick
def test_transforms_are_detected():
    calls = []

    def record_state(x):
        calls.append(private.is_transforming())
        return x

    torch.func.vmap(record_state)(torch.ones(2))
    for transform in (torch.autograd.forward_ad.dual_level(), FlopCounterMode(display=False)):
        with transform:
            record_state(None)
    record_state(None)
    assert calls == [True, True, True, False]


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "state_dict_pre_hook"])
def test_only_matching_hooks_are_removed(kind):
    module, calls = nn.Identity(), []
    hooks = {name: lambda *_, name=name: calls.append(name) for name in ("kept", "removed")}
    for hook in hooks.values():
        getattr(module, f"register_{kind}")(hook)
    private.remove_hooks(module, lambda hook: hook is hooks["removed"])
    module(torch.ones(1))
    module.state_dict()
    assert calls == ["kept"]


@pytest.mark.quick
def test_a_scripted_function_keeps_the_python_one():
    def double(x):
        return 2 * x

    assert private.unwrap_scripted_function(torch.jit._script.script(double)) is double


@pytest.mark.quick
def test_a_nested_module_edits_its_part_of_a_state_dict():
    class ModuleWithExtraEntry(private.StateDictEditor):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def edit_before_save(self, state_dict, prefix):
            state_dict[prefix + "extra"] = torch.zeros(1)

        def edit_before_load(self, state_dict, prefix):
            del state_dict[prefix + "extra"]

    model = nn.Sequential(ModuleWithExtraEntry())
    state = model.state_dict() | {"0.weight": torch.tensor([5.0])}
    model.load_state_dict(state)
    assert list(state) == ["0.extra", "0.weight"]
    assert model[0].weight.item() == 5


@pytest.mark.quick
def test_calls_can_be_hidden_from_a_torch_function_mode():
    calls, x = [], torch.ones(1)

    class RecordingMode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args)

    with RecordingMode():
        with private.disable_torch_function():
            torch.sin(x)
        torch.cos(x)
    assert calls == [torch.cos]


def test_compiled_objects_are_unwrapped():
    def double(x):
        return 2 * x

    module, compiled = nn.Linear(2, 2), torch.compile(double, backend="eager")
    assert private.unwrap_compiled_module(torch.compile(module, backend="eager")) is module
    assert private.unwrap_compiled_module(module) is None
    assert private.unwrap_compiled_function(compiled) is double
    assert private.unwrap_compiled_function(functools.wraps(compiled)(lambda x: compiled(x) + 1)) is None


def test_compiler_can_be_disabled():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def double(x):
        return 2 * x

    with private.disable_compiler():
        assert double(torch.ones(1)).item() == 2
    assert not graphs
    double(torch.ones(1))
    assert graphs


@pytest.fixture
def mesh():
    """A device mesh of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_fsdp1_flattening_is_detected(mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel

    layer = nn.Linear(2, 2)
    assert not private.is_flattened_by_fsdp1(layer)
    FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    assert private.is_flattened_by_fsdp1(layer)


def test_fsdp2_shards_are_found_behind_unsharded_copies(mesh):
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(nn.Linear(2, 3, bias=False), mesh=mesh)
    shard = layer.weight
    assert private.get_local_ranges(shard) == [range(3), range(2)]
    assert not list(private.iter_unsharded_parameters(layer))
    layer.unshard()
    ((unsharded, sharded),) = private.iter_unsharded_parameters(layer)
    assert unsharded is layer.weight
    assert sharded is shard is not unsharded


@pytest.mark.quick
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("gelu", [None, "tanh", "none"])
def test_onednn_computes_a_linear_layer_and_its_gelu(gelu):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 16), torch.randn(32, 16), torch.randn(32)
    expected = F.gelu(F.linear(x, weight, bias), approximate=gelu) if gelu else F.linear(x, weight, bias)
    assert private.has_onednn_linear()
    for candidate in (weight, private.pack_onednn_weight(weight, rows=3)):
        torch.testing.assert_close(private.apply_onednn_linear(x, candidate, bias, gelu), expected)


@pytest.mark.quick
@pytest.mark.skipif(not private.has_bfloat16_instructions(), reason="this processor does not multiply bfloat16")
def test_onednn_adds_to_a_bfloat16_product_before_it_rounds():
    x, weight, bias = torch.ones(1, 2), torch.tensor([[256, 0.5]]).repeat(16, 1), torch.zeros(16)
    x, weight, bias, addend = (tensor.bfloat16() for tensor in (x, weight, bias, torch.full((1, 16), -256)))
    assert (F.linear(x, weight, bias) + addend).eq(0).all()  # bfloat16 cannot hold 256.5
    for candidate in (weight, private.pack_onednn_weight(weight, rows=3)):
        assert private.apply_onednn_linear_add(x, candidate, bias, addend).eq(0.5).all()


# formats/pth reads and writes the names in torch's files, which torch cannot change, and it imports none of them.
FILE_FORMAT = "formats/pth"
NAMED_TUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def iter_private_names(source):
    """Yield the attributes, keywords, imports and strings that start with one underscore or are torch's own dunders."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
                words = [name]
            case ast.FunctionDef(name=name) if name.endswith("_state_dict") and hasattr(nn.Module, name):
                words = [name]
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                words = [name]
            case _:
                continue
        for word in words:
            if re.fullmatch(r"_[a-zA-Z]\w*|torch[\w.]*\._\w[\w.]*|__create_\w+__", word):
                yield word


def iter_defined_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) if not name.endswith("_state_dict") or not hasattr(nn.Module, name):
                yield name
            case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, value=ast.Name(id="self"), ctx=ast.Store()):
                yield name


@pytest.mark.quick
def test_no_other_file_uses_a_private_name_of_torchs():
    """In a file that uses torch, a private name that the file does not itself define counts as torch's."""
    package = Path(private.__file__).parents[1]
    names_by_file = {}
    for path in package.rglob("*.py"):
        name, source = path.relative_to(package).as_posix(), path.read_text(encoding="utf-8")
        if re.search(r"(import|from) torch\b", source) and not name.startswith(FILE_FORMAT):
            if private_names := set(iter_private_names(source)) - set(iter_defined_names(source)) - NAMED_TUPLE_API:
                names_by_file[name] = private_names
    assert {"_orig_mod", "_guards", "_load_from_state_dict", "__create_chunk_list__"} <= names_by_file.pop(
        "utils/torch_private.py"
    )
    assert names_by_file == {}
