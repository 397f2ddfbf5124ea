"""Stores a matrix at a precision.

With 16 levels, plain rounding loses too much. So each group's scale and zero are searched for, and where sample inputs
are at hand, each weight's error is made up by the weights that are rounded after it.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers":
https://arxiv.org/abs/2210.17323
"""

import torch
from torch import Tensor, nn

from ffnserve_ir.bit_packing import pack_codes
from ffnserve_ir.matrix import StoredMatrix
from ffnserve_ir.weight_formats import FORMATS, FP32, WeightFormat
from ffnserve_models.blocks.matrices import as_array

# The search tries these multiples of the step that would just span a group.
_STEP_FACTORS = (1.0, 1.05, 0.95, 0.9, 0.85, 0.8)
# Errors are passed on within runs of this many inputs, so that the work grows only in step with a layer's size.
_RUN_INPUTS = 2048
# The samples only resemble real inputs, so they are trusted no more than the guess that inputs are independent.
_DAMPING = 1.0
_TINY = 1e-30


def lossless(weight: Tensor) -> list[WeightFormat]:
    """The float formats that hold every value, narrowest first."""
    halves = [FORMATS["bf16"], FORMATS["fp16"]]
    return [
        *(row for row in halves if all(_cast(part, row).float().equal(part) for part in (weight[:1], weight))),
        FP32,
    ]


def stored(weight: Tensor, weight_format: WeightFormat, samples: Tensor | None = None) -> StoredMatrix:
    """`weight` is [outputs, inputs], and `samples` is [tokens, inputs]."""
    if not weight_format.is_quantised:
        return StoredMatrix(weight_format, weight.shape[1], as_array(_cast(weight, weight_format)))
    codes, scales, zeros = _rounded(weight.detach(), weight_format, samples)
    blocks = {"scales": scales.numpy()} | ({} if zeros is None else {"zeros": zeros.numpy()})
    return StoredMatrix(weight_format, weight.shape[1], pack_codes(codes.numpy(), weight_format.bits), blocks)


def _cast(weight: Tensor, floats: WeightFormat) -> Tensor:
    return weight.to(getattr(torch, floats.dtype.name))


def _rounded(
    weight: Tensor, weight_format: WeightFormat, samples: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes [outputs, groups, group], and each group's scale and any zero."""
    size, top = weight_format.group, 2**weight_format.bits - 1
    padding = (0, -weight.shape[1] % size)
    weight = nn.functional.pad(weight, padding)
    if not weight_format.offset:
        groups = weight.view(len(weight), -1, size)
        scales = groups.abs().amax(-1).clamp_min(_TINY) / (weight_format.middle - 1)
        return (groups / scales[..., None]).round_().add_(weight_format.middle).to(torch.uint8), scales, None
    runs = weight.split(_RUN_INPUTS, dim=1)
    if samples is None:
        parts = [_round_apart(run.unflatten(1, (-1, size)), top) for run in runs]
    else:
        sample_runs = nn.functional.pad(samples, padding).split(_RUN_INPUTS, dim=1)
        parts = [_round_in_turn(run, some, size, top) for run, some in zip(runs, sample_runs, strict=True)]
    codes, scales, zeros = (torch.cat(pieces, dim=1) for pieces in zip(*parts, strict=True))
    return codes.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8)


def _codes(weights: Tensor, scales: Tensor, zeros: Tensor, top: int) -> Tensor:
    return ((weights / scales).round() + zeros).clamp(0, top)


def _search(groups: Tensor, importance: Tensor | float, top: int) -> tuple[Tensor, Tensor]:
    """[..., group] -> the scales and zeros, each [..., 1], with the least squared error."""
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    span = (high - low).clamp_min(_TINY)
    units = groups / span  # Squares of the weights themselves might underflow.
    best_errors, best_steps, best_zeros = (
        torch.full_like(span, torch.inf),
        torch.ones_like(span),
        torch.zeros_like(span),
    )
    for factor in _STEP_FACTORS:
        step = torch.full_like(span, factor / top)
        zeros = (top / 2 - (high + low) / span / 2 / step).round().clamp(0, top)
        levels = _codes(units, step, zeros, top) - zeros
        # Once the codes are chosen, least squares gives the step that suits them.
        size = (importance * levels * levels).sum(-1, keepdim=True)
        step = torch.where(size > 0, (importance * levels * units).sum(-1, keepdim=True) / size, step)
        errors = (importance * (levels * step - units).square()).sum(-1, keepdim=True)
        better = errors < best_errors
        best_errors, best_steps = errors.where(better, best_errors), step.where(better, best_steps)
        best_zeros = zeros.where(better, best_zeros)
    return best_steps * span, best_zeros


def _round_apart(groups: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    scales, zeros = _search(groups, 1.0, top)
    return _codes(groups, scales, zeros, top), scales, zeros


def _round_in_turn(weight: Tensor, samples: Tensor, size: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds one input's weights at a time, and moves the later ones so that the samples' outputs change least."""
    samples = samples / samples.abs().max().clamp_min(_TINY)
    moments = (samples.T @ samples).double()
    moments /= moments.diagonal().mean().clamp_min(_TINY)
    moments.diagonal().add_(_DAMPING)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True).float()
    # Row i says how much of input i's error each later input takes on.
    shares, importance = factor / factor.diagonal()[:, None], factor.diagonal() ** -2
    left, parts = weight.T.clone(memory_format=torch.contiguous_format), []
    for start in range(0, len(left), size):
        stop = start + size
        scales, zeros = (found[:, 0] for found in _search(left[start:stop].T, importance[start:stop], top))
        codes, errors = torch.empty_like(left[start:stop]), torch.empty_like(left[start:stop])
        for place, index in enumerate(range(start, stop)):
            codes[place] = _codes(left[index], scales, zeros, top)
            errors[place] = left[index] - (codes[place] - zeros) * scales
            left[index + 1 : stop] -= shares[index, index + 1 : stop, None] * errors[place]
        left[stop:] -= shares[start:stop, stop:].T @ errors
        parts.append((codes.T, scales[:, None], zeros[:, None]))
    codes, scales, zeros = (torch.stack(pieces, dim=1) for pieces in zip(*parts, strict=True))
    return codes, scales, zeros
