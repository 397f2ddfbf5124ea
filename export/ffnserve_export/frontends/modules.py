"""Chooses the front end for a module, a program or a file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ffnserve_models import GMLP, Block, FeedForward
from ffnserve_models.blocks.gmlp import PooledHead
from ffnserve_models.readers.sentence_heads import Head

from ..errors import ExportError, MixingError, UnfitError
from .blocks import altered_in, convert_feed_forward, convert_gmlp, convert_head, is_feed_forward
from .calling import Declared, Output, is_mask_name, mask_parameter, several_inputs
from .converter import ConvertedLayer, Options
from .foreign import convert_foreign
from .onnx.files import OnnxFile
from .probes import MIXING_ADVICE, converted, find_width, position_wise, random_input, run_module, with_axes
from .sequences import called, sequence_model


class Given(NamedTuple):
    """What the user has said of the module."""

    d_in: int | None = None
    seq_len: int | None = None
    max_len: int | None = None
    output: Output = None


NOTHING_GIVEN = Given()


class _Program(Declared):
    """An exported program, without the checks that tie it to the sizes for which it was made."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        inputs = program.graph_signature.user_inputs
        examples = {node.name: node.meta["val"] for node in program.graph.nodes if node.name in inputs}
        if len(examples) < len(inputs) or not all(isinstance(each, Tensor) for each in examples.values()):
            raise ExportError(f"the program takes {list(inputs)}; it must take a tensor of floats, and any mask")
        shapes = {name: [size if isinstance(size, int) else None for size in x.shape] for name, x in examples.items()}
        self.declare([(name, x.dtype, shapes[name]) for name, x in examples.items()])
        x = next(iter(examples.values()))
        if x.ndim == 3 and self.shape[1] is None and (limits := program.range_constraints.get(x.shape[1].node.expr)):
            self.declare_lengths(int(limits.lower), int(limits.upper) if limits.upper.is_Integer else None)
        self.declared_type = torch.float64 if x.dtype == torch.float64 else torch.float32
        self._names = tuple(program.call_spec.in_spec.child(1).context)  # An input may have been given by name.
        self.program = program.module(check_guards=False)
        self.program._forward_pre_hooks.clear()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        given = [x] if mask is None else [x, mask]
        positional = len(given) - len(self._names)
        return self.program(*given[:positional], **dict(zip(self._names, given[positional:], strict=True)))

    def train(self, mode: bool = True) -> "_Program":
        """Its mode was fixed when it was exported."""
        return self


def as_module(source: object) -> nn.Module:
    if isinstance(source, ExportedProgram):
        return _Program(source)
    if not isinstance(source, nn.Module):
        raise ExportError(
            f"expected a torch.nn.Module or an ExportedProgram, not {type(source).__name__}; "
            "`ffnserve export` takes checkpoints and files"
        )
    return source


def convert(module: nn.Module, options: Options, given: Given = NOTHING_GIVEN) -> Iterator[ConvertedLayer]:
    for name, value in zip(given._fields, given[:3], strict=False):
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise ExportError(f"{name} is {value}; it must be at least 1")
    if given.seq_len and given.max_len:
        raise ExportError("pass max_len for any length up to that, or seq_len for one fixed length, but not both")
    for layer in _layers(module, options, given):
        if given.d_in not in (None, layer.graph.d_in):
            raise ExportError(f"d_in is {given.d_in}, but the module takes {layer.graph.d_in}")
        yield layer


def _layers(module: nn.Module, options: Options, given: Given) -> Iterable[ConvertedLayer]:
    d_in, seq_len, max_len, output = given
    if is_feed_forward(module) and given[1:] == NOTHING_GIVEN[1:]:
        return [convert_feed_forward(module, options)]
    if isinstance(module, GMLP) and (seq_len or max_len) in (None, module.seq_len) and output is None:
        if altered_in(module) is None and not (max_len and module.fixed_length):
            return convert_gmlp(module, options)
        seq_len, max_len = (
            (module.seq_len, None) if seq_len or (module.fixed_length and not max_len) else (None, module.seq_len)
        )
    if isinstance(module, PooledHead):
        return [convert_head(module, options)]
    if isinstance(module, Declared):
        return [_declared(module, options, given)]
    length = seq_len or max_len
    if isinstance(module, Head):
        d_in = module.d_in
    elif isinstance(module, GMLP | Block | FeedForward):
        d_in = d_in or getattr(getattr(module, "mlp", module), "d_model", None)
    name, needs_more = mask_parameter(module)
    if needs_more and not length:
        if is_mask_name(name):
            raise ExportError(f"the module takes {name}; pass max_len, the most tokens that a sequence may have")
        raise several_inputs(["its input", name])
    if d_in is None and isinstance(module, torch.jit.ScriptModule) and not needs_more:
        d_in = find_width(called(module, output), _shapes(module), [[2, length]] if length else [[5], [2, 5]])
    if d_in is None:
        raise ExportError(f"pass d_in, the width of the input that this {type(module).__name__} takes")
    if length:
        return [convert_foreign(*sequence_model(module, output, d_in, seq_len or 1, length), options)]
    interface = position_wise(module := called(module, output), d_in)
    try:
        return [convert_foreign(module, interface, options)]
    except MixingError as error:
        raise ExportError(f"{error}. {MIXING_ADVICE}") from error


def _declared(module: Declared, options: Options, given: Given) -> ConvertedLayer:
    """Its input's axes are known. It is served as rows if it can be, and else as sequences."""
    shape, (shortest, longest), length = module.shape, module.lengths, given.seq_len or given.max_len
    plain, as_rows = called(module, given.output), _rows_among_unit_axes(module, given.output)
    if not (as_rows or 1 <= len(shape) <= 3) or (length and len(shape) != 3):
        raise ExportError(f"its input has {len(shape)} axes; it must be [rows, width] or [batch, tokens, width]")
    weights = module.weight_shapes if isinstance(module, OnnxFile) else _shapes(module)
    width = shape[-1] or given.d_in or find_width(plain, weights, [[size or 2 for size in shape[:-1]]])
    if length and longest and not shortest <= length <= longest:
        raise ExportError(f"it was saved for {shortest} to {longest} tokens, and not for {length}")
    if not length and len(shape) == 3:
        shortest, length = (shape[1], shape[1]) if shape[1] else (shortest, longest)
    as_declared = [(plain, width, max(len(shape), 2))] if len(shape) <= 3 else []
    attempts = [] if given.seq_len or given.max_len or module.mask else [*as_declared, *as_rows]
    problem = UnfitError("it takes a mask")
    for each, d_in, axes in attempts:
        try:
            return convert_foreign(each, with_axes(each, d_in, axes), options)
        except UnfitError as error:
            problem = error
    if length:
        try:
            interface = sequence_model(module, given.output, width, given.seq_len or shortest, length)
            return convert_foreign(*interface, options)
        except UnfitError as error:
            problem = error
    elif len(shape) == 3:
        raise ExportError(f"{problem}. For sequences, give the most tokens with --max-len or max_len") from problem
    advice = ". If it was saved for one batch size, export it again with a dynamic first axis" if shape[0] else ""
    raise ExportError(f"{problem}{advice}") from problem


def _rows_among_unit_axes(module: Declared, output: Output) -> list[tuple[nn.Module, int, int]]:
    """The module on [rows, width], with that width and its two axes, if its input's other axes all have size 1."""
    shape = module.shape
    rows = shape.index(None) if None in shape else 0
    wide = [size for size in shape[rows + 1 :] if size != 1] or [1]
    if len(shape) < 3 or len(wide) > 1 or wide[0] is None or set(shape[:rows]) - {1} or module.mask:
        return []
    sizes = [-1 if axis == rows else size or 1 for axis, size in enumerate(shape)]
    if sizes[1:] == [wide[0], 1]:  # These may be tokens of width 1.
        with suppress(UnfitError):
            if run_module(called(module, output), random_input(2, *sizes[1:])).shape[1:2] == (wide[0],):
                return []
    return [(called(module, output, shape=sizes), wide[0], 2)]


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in (*module.parameters(), *module.buffers())]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[nn.Module]:
    """The module in eval mode and on the CPU, with any 16-bit weights widened. The caller's own is left as it was."""
    module = converted(module, [torch.float16, torch.bfloat16], torch.float32)
    # TorchScript that has been frozen has no mode.
    modes = {child: child.training for child in module.modules() if hasattr(child, "training")}
    try:
        yield module.eval()
    finally:
        for child, training in modes.items():
            child.training = training
