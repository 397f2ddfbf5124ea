"""Chooses the front end for a module, a program or a file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ffnserve_models import GMLP, Block, FeedForward
from ffnserve_models.readers.sentence_heads import Head

from ..errors import ExportError, MixingError, UnfitError
from .blocks import altered_in, convert_feed_forward, convert_gmlp, is_feed_forward
from .converter import ConvertedLayer, Options
from .foreign import convert_foreign
from .onnx.files import OnnxFile
from .probes import converted, find_width, fixed_length, position_wise, with_axes
from .program_file import ProgramFile


class _Program(nn.Module):
    """An exported program, without the checks that tie it to the sizes for which it was made."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        inputs = program.graph_signature.user_inputs
        examples = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
        if len(inputs) != 1 or not (isinstance(examples[0], Tensor) and examples[0].is_floating_point()):
            raise ExportError(f"the program takes {list(inputs)}; it must take one tensor of floats")
        self.shape = [size if isinstance(size, int) else None for size in examples[0].shape]
        self.declared_type = torch.float64 if examples[0].dtype == torch.float64 else torch.float32
        self._names = tuple(program.call_spec.in_spec.child(1).context)  # An input may have been given by name.
        self.program = program.module(check_guards=False)
        self.program._forward_pre_hooks.clear()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.program(**dict.fromkeys(self._names, x)) if self._names else self.program(x)
        return y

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


def convert(
    module: nn.Module, options: Options, d_in: int | None = None, seq_len: int | None = None
) -> Iterator[ConvertedLayer]:
    for name, value in (("d_in", d_in), ("seq_len", seq_len)):
        if value is not None and value < 1:
            raise ExportError(f"{name} is {value}; it must be at least 1")
    for layer in _layers(module, options, d_in, seq_len):
        if d_in not in (None, layer.graph.d_in):
            raise ExportError(f"d_in is {d_in}, but the module takes {layer.graph.d_in}")
        yield layer


def _layers(module: nn.Module, options: Options, d_in: int | None, seq_len: int | None) -> Iterable[ConvertedLayer]:
    if is_feed_forward(module) and seq_len is None:
        return [convert_feed_forward(module, options)]
    if isinstance(module, GMLP) and seq_len in (None, module.seq_len):
        if (altered := altered_in(module)) is None:
            return convert_gmlp(module, options)
        if not (seq_len or module.fixed_length):
            raise ExportError(
                f"{altered} has a hook or a forward of its own, which might let padding reach other tokens; "
                f"pass seq_len={module.seq_len} to serve sequences of exactly that length"
            )
        seq_len = module.seq_len
    if isinstance(module, _Program | ProgramFile | OnnxFile):
        return [_declared(module, options, d_in, seq_len)]
    if isinstance(module, Head):
        d_in = module.d_in
    elif isinstance(module, GMLP | Block | FeedForward):
        d_in = d_in or getattr(getattr(module, "mlp", module), "d_model", None)
    elif d_in is None and isinstance(module, torch.jit.ScriptModule):
        d_in = find_width(module, _shapes(module), [[2, seq_len]] if seq_len else [[5], [2, 5]])
    if d_in is None:
        raise ExportError(f"pass d_in, the width of the input that this {type(module).__name__} takes")
    if seq_len:
        return [convert_foreign(module, fixed_length(module, d_in, seq_len), options)]
    interface = position_wise(module, d_in)
    try:
        return [convert_foreign(module, interface, options)]
    except MixingError as error:
        raise ExportError(
            f"{error}. If it is meant to mix tokens, pass seq_len to export it as a sequence model"
        ) from error


def _declared(
    module: _Program | ProgramFile | OnnxFile, options: Options, d_in: int | None, seq_len: int | None
) -> ConvertedLayer:
    """Its input's axes are known. If it mixes a fixed number of tokens, it is a sequence model."""
    shape, weights = module.shape, module.weight_shapes if isinstance(module, OnnxFile) else _shapes(module)
    if not 1 <= len(shape) <= 3 or (seq_len and len(shape) < 3):
        raise ExportError(f"its input has {len(shape)} axes; it must be [rows, width] or [batch, tokens, width]")
    width = shape[-1] or d_in or find_width(module, weights, [[size or 2 for size in shape[:-1]]])
    length = seq_len or (shape[1] if len(shape) == 3 else None)
    try:
        if not seq_len:
            with suppress(*[UnfitError] if length else []):
                return convert_foreign(module, with_axes(module, width, max(len(shape), 2)), options)
        assert length is not None
        return convert_foreign(module, fixed_length(module, width, length), options)
    except MixingError as error:
        advice = (
            ". If it is meant to mix tokens, export it again with a fixed number of them" if len(shape) == 3 else ""
        )
        raise ExportError(f"{error}{advice}") from error
    except UnfitError as error:
        advice = "If it was saved for one batch size, export it again with a dynamic first axis"
        raise ExportError(f"{error}. {advice}") from error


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
