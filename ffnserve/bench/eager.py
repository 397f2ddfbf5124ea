"""Eager PyTorch as a runner. Like ours, it goes from float32 in the host's memory to the same."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ffnserve_server.engine import Array

from .torch_graph import TorchGraph
from .workload import Workload

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# No processor's cache holds this much, and all the layers of a large model may not fit in memory once widened.
_ENOUGH_WEIGHT_BYTES = 2 << 30


class Eager:
    """`workload` has the layers that it holds. Making one raises ValueError if PyTorch cannot run them here."""

    def __init__(self, workload: Workload, checkpoint: str | None, device: str, threads: int) -> None:
        if device != "cpu" and not torch.cuda.is_available():
            raise ValueError("this build of torch cannot use the GPU; install one for CUDA")
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision("high" if workload.tf32 else "highest")
        self._device, self._dtype = device, _HALF_TYPES.get(workload.manifest.precision, torch.float32)
        self._layers: dict[str, Callable[[Tensor], Tensor]] = {}
        read, held = checkpoint and _reader(checkpoint), 0
        for layer in workload.layers:
            if read:
                self._layers[layer.name] = module = read(layer.name).to(device, self._dtype)
                held += sum(weight.nbytes for weight in module.parameters())
            else:
                self._layers[layer.name] = graph = TorchGraph(workload.folder, layer, device, self._dtype)
                held += graph.weight_bytes
            if held >= _ENOUGH_WEIGHT_BYTES and not workload.is_whole:
                break
        self.workload = workload._replace(layers=workload.layers[: len(self._layers)])
        what = "the source's own modules" if read else "the stored graph, node by node"
        self.description = f"{what}, in {str(self._dtype).removeprefix('torch.')}"

    @torch.inference_mode()
    def __call__(self, layer: str | None, x: Array) -> Array:
        y = torch.from_numpy(x).to(self._device).to(self._dtype)
        for name in self._layers if layer is None else [layer]:
            y = self._layers[name](y)
        return y.float().cpu().numpy()


def _reader(checkpoint: str) -> Callable[[str], nn.Module]:
    from ffnserve_models.blocks.mixture import MixtureOfExperts
    from ffnserve_models.readers.choice import reader_for
    from ffnserve_models.readers.gguf.files import open_files

    reader = reader_for(open_files(checkpoint))

    def read(name: str) -> nn.Module:
        module = reader.read(name)
        for mixture in [each for each in module.modules() if isinstance(each, MixtureOfExperts)]:
            mixture.experts = nn.ModuleList(list(mixture.experts))  # A reader leaves them on disk until each call.
        return module.eval()

    return read
