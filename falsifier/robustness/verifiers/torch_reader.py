"""Reads a torch module by running it once and following the input through every torch function that it meets.

Whatever is not followed is taken for a constant, so nothing may get from the input to a tensor unseen. Compiled code
could. It is caught at the dispatcher or, if it bypasses that too, by the input being NaN, which no constant may hold.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from falsifier.robustness.models import run_model, use_eval_mode
from falsifier.robustness.verifiers.builder import Builder, Expr, UnsupportedError, make_op_error
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.torch_operators import OPERATORS

_METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cuda", "is_floating_point"}
_METADATA |= {"zeros_like", "ones_like", "new_zeros", "new_ones"}
_INDEXING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "__getitem__"}
_INDEXING |= {"T", "mT", "t", "movedim", "expand", "repeat", "flip", "roll", "narrow", "pixel_shuffle"}
_CASTS = {"to", "type_as"}  # of a second tensor, they read only its type
_COPIES = _CASTS | {"contiguous", "clone", "detach", "float", "double"}


def from_torch(model: Callable[[Tensor], Tensor], example: Tensor, dtype: torch.dtype = torch.float64) -> Network:
    """The network that `model`, in evaluation mode, computes on a batch of one input like `example`. Gradients reach
    its parameters."""
    builder = Builder((1, *example.shape), dtype, example.device)
    builder.record_dtype(example.dtype)
    tracer, returned = _Tracer(builder), []
    detector = _UntracedOperationDetector(tracer)

    def run_traced(x: Tensor) -> Tensor:
        tracer.record_value(x, builder.input)
        with detector, tracer:
            returned.append(model(x))
        return x.new_zeros(1)

    try:
        with use_eval_mode(model):
            run_model(run_traced, torch.full_like(example[None], torch.nan))
    finally:  # compiled code may wrap an error that was raised inside it
        if detector.bypassed:
            raise UnsupportedError("The verifiers cannot read compiled code. Pass the eager module or an ONNX file.")
    value = tracer.resolve_value(getattr(returned[0], "logits", returned[0]))
    if not isinstance(value, Expr):
        raise UnsupportedError("The verifiers need a model that returns one tensor, which depends on its input.")
    return builder.build_network(value)


class _Tracer(TorchFunctionMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder
        self._seen: dict[int, tuple[Tensor, int, Expr]] = {}  # holds each tensor, so that its id stays its own
        self.busy = False

    def record_value(self, tensor: Tensor, value: Expr) -> None:
        self._seen[id(tensor)] = tensor, tensor._version, value

    def is_traced(self, *nested: Any) -> bool:
        return any(id(item) in self._seen for item in _iterate_leaves(nested))

    def resolve_value(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(self.resolve_value(item) for item in argument)
        if id(argument) not in self._seen:
            return argument
        _, version, value = self._seen[id(argument)]
        if argument._version != version:
            raise UnsupportedError("The verifiers cannot trace a tensor that is changed in place through a view.")
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.busy = True
        try:
            return self._trace_call(func, args, kwargs or {})
        finally:
            self.busy = False

    def _trace_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA or not self.is_traced(*(args[:1] if name in _CASTS else [args, *kwargs.values()])):
            return func(*args, **kwargs)
        operands, options = self.resolve_value(args), {key: self.resolve_value(item) for key, item in kwargs.items()}
        options.pop("inplace", None)
        if not operands and "input" in options:
            operands = (options.pop("input"),)
        try:
            value = self._translate_call(name, func, operands, options)  # first, so that what is refused never runs
            result = func(*args, **kwargs)
            if getattr(result, "dtype", None) not in (torch.float32, torch.float64):
                raise UnsupportedError("its result is neither float32 nor float64")
            if value.shape != result.shape:
                raise UnsupportedError("these arguments are not supported")
        except (UnsupportedError, TypeError) as error:
            reason = error if isinstance(error, UnsupportedError) else "it has an unsupported argument"
            raise UnsupportedError(f"The verifiers cannot bound the model's {name!r}: {reason}.") from None
        self._builder.record_dtype(result.dtype)
        self.record_value(result, value)
        return result

    def _translate_call(self, name: str, func: Any, operands: Any, options: dict[str, Any]) -> Expr:
        builder = self._builder
        if name in _COPIES:
            return operands[0]
        if name in _INDEXING:
            return builder.take_entries(operands[0], func(builder.get_indices(operands[0]), *operands[1:], **options))
        if name.strip("_") not in OPERATORS:
            raise make_op_error(name)
        if name.endswith("_") and not name.endswith("__") and not isinstance(operands[0], Expr):
            raise UnsupportedError("it writes in place to a constant. Write a = a + b, not a += b")
        return OPERATORS[name.strip("_")](builder, *operands, **options)


class _UntracedOperationDetector(TorchDispatchMode):
    """Notices operations on the input that did not pass through the tracer."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer, self.bypassed = tracer, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes longer than most proofs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._tracer.busy and self._tracer.is_traced(args, *kwargs.values()):
            self.bypassed = True
        return func(*args, **kwargs)


def _iterate_leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from _iterate_leaves(item)
    else:
        yield nested
