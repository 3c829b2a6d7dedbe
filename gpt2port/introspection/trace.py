"""Records a forward pass, one torch function call at a time."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.torch_bridge import iter_tensors
from gpt2port.utils import torch_private

# The torch functions that draw random numbers and take a `generator`, without leading and trailing underscores.
RANDOM_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random"),
    *("uniform", "normal", "bernoulli", "multinomial", "poisson", "exponential", "geometric", "cauchy"),
    *("log_normal", "binomial", "sample_dirichlet", "standard_gamma", "kaiming_uniform", "trunc_normal"),
}
# The attention functions that apply dropout themselves, and the index of their `dropout_p` argument.
DROPOUT_RATE_INDICES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_ADDITIONS = {"add", "radd", "iadd", "embedding", "getitem", "index_select"}  # a row that is looked up is added too
_NON_MULTIPLICATIONS = {*_ADDITIONS, "cat", "concat", "concatenate"}
_MATMULS = {"linear", "matmul", "addmm", "mm", "einsum"}
_BIAS_FIRST_OPERATIONS = {"addmm", "baddbmm", "addcmul"}
_CONVERSIONS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}  # the second tensor gives a dtype or a shape


@dataclass
class ParameterUse:
    """The first operation on a parameter and an activation, which is any tensor that depends on the ids."""

    name: str
    is_factor: bool  # as a matrix or a norm weight is; a bias or a position embedding is added
    lookup_ids: list[int]  # the activation, if it is one integer or one one-hot row for each token
    previous_parameter: str  # the last one that was applied to the activation
    input: Array | None  # the activation, if it is [T, C]
    value_count: int  # `len(trace.values)` at that time
    output_size: int  # of the result's last axis


@dataclass
class DropoutCall:
    rate: float
    is_active: bool  # its `training` argument
    module: str  # the submodule that made the call
    last_parameter: str  # the last one that was applied to its input
    is_before_blocks: bool
    is_on_attention_weights: bool


class BlocksReached(BaseException):
    """Ends a run early. It is not an Exception, so that the model's code does not catch it."""


class Trace(TorchFunctionMode):
    """Records the order in which parameters are used, and each activation of shape [T, `hidden_size`]."""

    def __init__(self, hidden_size: int = 0, stops_at_blocks: bool = False) -> None:
        super().__init__()
        self._hidden_size = hidden_size
        self._stops_at_blocks = stops_at_blocks

    @contextmanager
    def record_forward(
        self, model: torch.nn.Module, parameters: Iterable[tuple[str, torch.Tensor]], ids: torch.Tensor
    ) -> Iterator[None]:
        """Discard any earlier record, and start a new one. `model` must be a private copy, since it keeps the hooks."""
        self.uses: dict[str, ParameterUse] = {}
        self.use_counts: Counter[str] = Counter()
        self.values: list[Array] = []
        self.value_modules: list[str] = []  # the submodule that computed each value
        self.pre_block_values: list[Array] = []  # with duplicates, so that the indices of two runs correspond
        self.dropout_calls: list[DropoutCall] = []  # those with a rate above 0
        self.random_modules: list[str] = []  # the submodules that called one of RANDOM_FUNCTIONS
        self.operations: set[str] = set()  # the torch functions that were applied to an activation
        self.called_modules: set[str] = set()
        self._token_count = ids.numel()
        self._is_before_blocks = True
        self._module_stack = [""]
        self._last_product: Array | None = None  # of an activation and a matrix
        # For each activation, the first and the last parameter of the last operation that had any.
        self._activations = WeakIdKeyDictionary({ids: ("", "")})
        self._derived_tensors = WeakIdKeyDictionary()  # such as `weight.T`, with the names of their parameters
        # By id, since torch cannot materialize a meta parameter while a weak reference to it exists.
        self._parameter_names = {id(tensor): [name] for name, tensor in parameters}
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self._enter_module(name))
            module.register_forward_hook(self._exit_module)
        with self:
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation, args, kwargs = getattr(func, "__name__", "").strip("_"), list(args), dict(kwargs or {})
        if "dropout" in operation or operation in DROPOUT_RATE_INDICES:
            self._record_dropout(operation, args, kwargs)
        if operation in RANDOM_FUNCTIONS:
            self.random_modules.append(self._module_stack[-1])

        result = func(*args, **kwargs)
        outputs = list(iter_tensors(args[0] if operation == "setitem" else result))
        if outputs and "dropout" not in operation:
            inputs = args[:1] if operation in _CONVERSIONS else [*args, *kwargs.values()]
            self._record_operation(operation, list(iter_tensors(inputs)), outputs)
        return result

    def _enter_module(self, name: str) -> None:
        self._module_stack.append(name)
        self.called_modules.add(name)

    def _exit_module(self, *_: object) -> None:
        self._module_stack.pop()

    def _record_dropout(self, operation: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        x = next(iter_tensors((args, kwargs)))
        if rate_index := DROPOUT_RATE_INDICES.get(operation):
            rate = args[rate_index] if len(args) > rate_index else kwargs.get("dropout_p")
            is_active, is_on_weights = kwargs.get("training", True), True
        else:
            rate, is_active, *_ = [value for value in (*args, *kwargs.values()) if value is not x]
            is_on_weights = x.shape[-2:] == (self._token_count, self._token_count) and bool((x >= 0).all())
        if rate:
            # nn.MultiheadAttention applies its Q, K and V matrices in the same call.
            names = [*self._get_parameter_names(iter_tensors((args, kwargs))), self._activations.get(x, ("", ""))[1]]
            module = self._module_stack[-1]
            call = DropoutCall(float(rate), is_active, module, names[0], self._is_before_blocks, is_on_weights)
            self.dropout_calls.append(call)

    def _record_operation(self, operation: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        x, constants = self._split_operands(operation, inputs)
        names = self._get_parameter_names(constants)
        if x is None:
            self._derived_tensors.update((output, names) for output in outputs if names)
            return
        self.operations.add(operation)
        self._record_uses(operation, x, constants, outputs[0])
        applied = (names[0], names[-1]) if names else self._activations.get(x, ("", ""))
        self._activations.update((output, applied) for output in outputs)

        values = [self._copy_hidden_states(output) for output in outputs]
        if self._is_before_blocks:
            self.pre_block_values += [value for value in values if value is not None]
        if names and operation in _ADDITIONS:
            for addend in constants:  # the replay looks up `h @ w + b`, which `x + h @ w + b` never computes
                if self._last_product is not None and addend.numel() == self._hidden_size:
                    self._record_value(self._last_product + addend.cpu().float().numpy().ravel())
        elif names:
            self._last_product = values[0] if any(tensor.dim() >= 2 for tensor in constants) else None
        for value in values:
            self._record_value(value)

    def _split_operands(
        self, operation: str, inputs: list[torch.Tensor]
    ) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
        """Return the first activation among `inputs`, if any, and the inputs that are not activations."""
        if operation in _BIAS_FIRST_OPERATIONS:
            inputs = inputs[1:] + inputs[:1]
        activations = [tensor for tensor in inputs if tensor in self._activations]
        constants = [tensor for tensor in inputs if tensor not in self._activations]
        if not activations and operation in _MATMULS and not self._is_before_blocks:
            # Opaque code, such as TorchScript, computed the operand that is not a parameter.
            if parameters := [tensor for tensor in constants if self._get_parameter_names([tensor])]:
                others = (tensor for tensor in constants if not self._get_parameter_names([tensor]))
                return next((tensor for tensor in others if tensor.dim() > 1), None), parameters
        return next(iter(activations), None), constants

    def _record_uses(
        self, operation: str, x: torch.Tensor, constants: list[torch.Tensor], output: torch.Tensor
    ) -> None:
        for index, name in enumerate(self._get_parameter_names(constants)):
            self.use_counts[name] += 1
            if name in self.uses:
                continue
            ids, x_value = self._get_lookup_ids(x), self._copy_hidden_states(x)
            is_factor = index == 0 and operation not in _NON_MULTIPLICATIONS and not ids  # a fused bias is second
            previous, _ = self._activations.get(x, ("", ""))
            output_size = output.shape[-1] if output.dim() else 1
            self.uses[name] = ParameterUse(name, is_factor, ids, previous, x_value, len(self.values), output_size)
            if is_factor and x_value is not None and any(tensor.numel() > 1 for tensor in constants):
                self._is_before_blocks = False
                if self._stops_at_blocks:
                    raise BlocksReached

    def _record_value(self, value: Array | None) -> None:
        if value is not None and not (self.values and np.array_equal(value, self.values[-1])):
            self.values.append(value)
            self.value_modules.append(self._module_stack[-1])

    def _get_parameter_names(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        names = (self._derived_tensors.get(tensor) or self._parameter_names.get(id(tensor), []) for tensor in tensors)
        return list(itertools.chain.from_iterable(names))

    def _get_lookup_ids(self, tensor: torch.Tensor) -> list[int]:
        if not tensor.is_floating_point() and tensor.numel() == self._token_count:
            return tensor.flatten().tolist()
        if self.uses or tensor.numel() % self._token_count:
            return []
        rows = tensor.reshape(self._token_count, -1)
        is_one_hot = ((rows != 0).sum(-1) == 1).all() and (rows.sum(-1) == 1).all()
        return rows.argmax(-1).tolist() if is_one_hot else []

    def _copy_hidden_states(self, tensor: torch.Tensor) -> Array | None:
        """Return a copy of `tensor` if it is [T, C]. The model may later modify it in place."""
        size = self._hidden_size
        with torch_private.disable_torch_function():  # the guard would double the cost of these calls
            if tensor.numel() != self._token_count * size or not tensor.is_floating_point():
                return None
            if tensor.shape[-1] != size and tensor.shape[-2:] != (size, 1):
                return None
            return tensor.cpu().float().numpy().reshape(self._token_count, -1).copy()
