"""Chooses how a module or an exported program is cut into layers and stages."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts
from ffnserve_models.readers.sentence_heads import Head

from ..errors import ExportError
from ..stages import Plan, plan_feed_forward, plan_gmlp
from .onnx_file import with_script_graph
from .probes import Shape, find_width, plan_declared, plan_fixed_length, plan_position_wise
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


def plans_for(module: nn.Module, d_in: int | None = None, seq_len: int | None = None) -> list[Plan]:
    for name, value in (("d_in", d_in), ("seq_len", seq_len)):
        if value is not None and value < 1:
            raise ExportError(f"{name} is {value}; it must be at least 1")
    # A subclass with its own forward may compute anything, so it counts as the user's own module.
    mlp = module.mlp if isinstance(module, Block) and type(module).forward is Block.forward else module
    is_ours = isinstance(mlp, FeedForward | MixtureOfExperts) and type(mlp).forward in (
        FeedForward.forward,
        MixtureOfExperts.forward,
    )
    if isinstance(module, Block | FeedForward | MixtureOfExperts) and is_ours and seq_len is None:
        plans = [plan_feed_forward(module)]
    elif any(isinstance(child, MixtureOfExperts) for child in module.modules()):
        raise ExportError("a MixtureOfExperts cannot be traced; export it alone or in a Block, with no seq_len")
    elif isinstance(module, GMLP) and type(module).forward is GMLP.forward and seq_len in (None, module.seq_len):
        plans = plan_gmlp(module)
    elif isinstance(module, _Program | ProgramFile):
        plans = [_plan_program(module, module.shape, d_in, seq_len)]
    else:
        plans = [_plan_foreign(module, module.d_in if isinstance(module, Head) else d_in, seq_len)]
    if d_in not in (None, plans[0].d_in):
        raise ExportError(f"d_in is {d_in}, but the module takes {plans[0].d_in}")
    return plans


def _plan_program(module: nn.Module, shape: Shape, d_in: int | None, seq_len: int | None) -> Plan:
    width = (shape and shape[-1]) or d_in or find_width(module, _shapes(module), [[size or 2 for size in shape[:-1]]])
    return plan_declared(module, shape, width, seq_len)


def _plan_foreign(module: nn.Module, d_in: int | None, seq_len: int | None) -> Plan:
    if d_in is None and isinstance(module, torch.jit.ScriptModule):
        d_in = find_width(module, _shapes(module), [[2, seq_len]] if seq_len else [[5], [2, 5]])
    if d_in is None:
        raise ExportError(f"pass d_in, the width of the input that this {type(module).__name__} takes")
    plan = plan_position_wise(module, d_in) if seq_len is None else plan_fixed_length(module, d_in, seq_len)
    has_script = any(isinstance(child, torch.jit.ScriptModule) for child in module.modules())
    return with_script_graph(plan, module) if has_script else plan


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in (*module.parameters(), *module.buffers())]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[nn.Module]:
    """The module in eval mode, in float32 and on the CPU. The caller's own is left as it was."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32) for tensor in tensors):
        module = copy.deepcopy(module).to("cpu", torch.float32)
    # TorchScript that has been frozen has no mode.
    modes = {child: child.training for child in module.modules() if hasattr(child, "training")}
    try:
        yield module.eval()
    finally:
        for child, training in modes.items():
            child.training = training
