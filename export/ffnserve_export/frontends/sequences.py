"""Works out, by running it, how a module takes sequences: its mask, its lengths, and whether it pools."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

import torch
from torch import Tensor, nn

from ..errors import ExportError, MixingError, UnfitError
from .calling import Called, Declared, Mask, Output, is_mask_name, mask_parameter, several_inputs
from .onnx.files import OnnxFile
from .probes import FailureError, Interface, is_same, random_input, run_module

# A module that needs more tokens than this, as a wide convolution might, is taken for one of a fixed length.
_MOST_NEEDED_TOKENS = 64


def called(
    module: nn.Module,
    output: Output,
    mask: Mask | None = None,
    shape: list[int] | None = None,
    padded_length: int | None = None,
) -> nn.Module:
    """The module with one input and one output. A file has chosen its output already."""
    if isinstance(module, OnnxFile):
        return module.with_one_input(mask, shape)
    if isinstance(module, torch.jit.ScriptModule) and output is None and not (mask or shape):
        return module  # Inside plain Python, its branches would be lost to tracing.
    return Called(module, output, mask, shape, padded_length)


def sequence_model(
    module: nn.Module, output: Output, d_in: int, shortest: int, longest: int
) -> tuple[nn.Module, Interface]:
    """The module as it is called on a sequence alone, and what it then takes and gives."""
    module, is_fixed = _with_any_mask(module, output, d_in, shortest, longest), shortest == longest
    run_module(module, random_input(1, longest, d_in))
    tried = range(shortest, min(longest, shortest + _MOST_NEEDED_TOKENS))
    shortest = next((length for length in tried if _takes(module, length, d_in)), longest)
    if shortest == longest and not is_fixed:
        raise ExportError(
            f"the module takes {longest} tokens, but no fewer; pass seq_len={longest} to serve exactly that length, "
            "or give its forward a mask"
        )
    shapes = {}
    for length in {shortest, longest, longest + is_fixed}:  # A pooled row may be as wide as the tokens are many.
        with suppress(FailureError):
            shapes[length] = _shape_for_one(module, random_input(3, length, d_in))
    is_pooled = not all(shape[:1] == (length,) for length, shape in shapes.items())
    rows = {shape if is_pooled else shape[1:] for shape in shapes.values()}
    if len(rows) > 1 or sum(size > 1 for size in next(iter(rows))) > 1:
        raise ExportError(
            f"the module turns a sequence of shape {[longest, d_in]} into {list(shapes[longest])}; "
            "it must give one row for each token, or one of a fixed width for the sequence"
        )
    return module, Interface(3, d_in, math.prod(rows.pop()), longest, shortest, is_pooled)


def _takes(module: nn.Module, length: int, d_in: int) -> bool:
    with suppress(FailureError):
        return bool(run_module(module, random_input(1, length, d_in)).isfinite().all())
    return False


def _shape_for_one(module: nn.Module, x: Tensor) -> tuple[int, ...]:
    alone = [run_module(module, sequence[None]) for sequence in x]
    if not torch.equal(alone[0].nan_to_num(), run_module(module, x[:1]).nan_to_num()):
        raise ExportError("the module gives a different answer each time, even in eval mode")
    try:
        y = run_module(module, x)
    except FailureError:  # A file may have been saved for one sequence at a time.
        return tuple(alone[0].shape[1:])
    if y.shape[:1] != x.shape[:1] or not is_same(torch.stack([each.ravel() for each in alone]), y.reshape(len(x), -1)):
        raise MixingError("the sequences of a batch")
    return tuple(y.shape[1:])


def _with_any_mask(module: nn.Module, output: Output, d_in: int, shortest: int, longest: int) -> nn.Module:
    name, is_needed = mask_parameter(module)
    fewer = max(shortest, longest - 1)
    if not is_needed and (not name or _takes(called(module, output), fewer, d_in)):
        return called(module, output)
    mask, hides_padding = _read_mask(module, output, name, random_input(2, longest, d_in))
    if _takes(alone := called(module, output, mask), fewer, d_in) or isinstance(module, Declared):
        return alone
    if not hides_padding:
        raise ExportError(
            f"the module takes only {longest} tokens, and its answers depend on what the padding holds; "
            f"mask the tokens before each step that mixes them, or pass seq_len={longest}"
        )
    return called(module, output, mask, padded_length=longest)


def _read_mask(module: nn.Module, output: Output, name: str, x: Tensor) -> tuple[Mask, bool]:
    """How the module wants its mask, and whether that keeps padding from the answers.

    With the right polarity, the answer follows the real tokens and not the padding. If padding leaks either way, the
    wrong polarity still shows as the one that leaves nothing of a sequence with no padding.
    """
    length, failures = x.shape[1], list[UnfitError]()
    kept, other = max(1, length // 2), x.flip(0) + 1
    first_half, every = (torch.arange(length).expand(2, -1) < count for count in (kept, length))

    def answer(mask: Mask, x: Tensor, is_real: Tensor) -> Tensor:
        try:
            y = run_module(Called(module, None if isinstance(module, OnnxFile) else output, mask), x, is_real)
        except FailureError as error:
            failures.append(error)
            return torch.tensor(math.nan)
        return y[:, :kept] if y.shape[1:2] == (length,) else y

    def follows(mask: Mask, is_real: Tensor, changed: Tensor) -> bool | None:
        """Whether the answer follows the changed tokens. None if there is no answer."""
        before, after = answer(mask, x, is_real), answer(mask, other.where(changed[..., None], x), is_real)
        return not torch.allclose(before, after, 1e-5, 1e-7) if (before + after).isfinite().all() else None

    def hides_padding(mask: Mask) -> bool:
        return bool(follows(mask, first_half, first_half)) and follows(mask, first_half, ~first_half) is False

    def hides_all(mask: Mask) -> bool:
        # An infinite mask leaves nothing of any answer that it reaches.
        return math.isfinite(mask.padding) and bool(follows(mask, every, every)) and not follows(mask, ~every, every)

    masks = list(_masks_for(module, name))
    if all(answer(mask, x, every).ndim == 0 for mask in masks) and len(failures) == len(masks):
        raise failures[0] if is_mask_name(name) else several_inputs(["its input", name])
    for test in (hides_padding, hides_all):
        for _, alike in groupby(masks, lambda mask: (mask.dtype, mask.axes)):
            if found := list(filter(test, alike)):
                if all(torch.allclose(answer(found[0], x, every), answer(each, x, every)) for each in found):
                    return found[0], test is hides_padding
                break
    raise ExportError(
        f"what the module does with {name} does not show whether true means a real token or padding; mask the tokens "
        "before each step that mixes them, or wrap it in a module whose forward(x) makes the mask"
    )


def _masks_for(module: nn.Module, name: str) -> Iterator[Mask]:
    if isinstance(module, Declared) and module.mask:
        forms = [module.mask]
    else:
        # Any second input that is multiplied by the first would pass for a mask of three axes.
        ranks = (2, 3) if is_mask_name(name) else (2,)
        forms = [(dtype, axes) for axes in ranks for dtype in (torch.bool, torch.float32, torch.int64)]
    for dtype, axes in forms:
        added = [(0, -math.inf)] if dtype.is_floating_point else []
        yield from (Mask(dtype, *values, axes) for values in [(1, 0), (0, 1), *added])
