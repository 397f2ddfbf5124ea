"""What can be done with a model whose FFNs are remote."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from ffnserve_ir.selection import describe_layers

from ..client.client import Client
from . import Layers
from .edits import Edit, Neurons, warn_of_no_use
from .mlp import RemoteMLP
from .recording import Recorder, Recording
from .steering import steering
from .swapping import chosen_layers


class Offloaded:
    """A model's remote layers.

    Each block applies to the calls that its own thread makes or, with `all_threads`, to those of any thread.
    `positions` count a row's real tokens from 0, cached ones too. Negative ones count back from its newest token.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._mlps = {module.layer: module for module in model.modules() if isinstance(module, RemoteMLP)}
        self.layers = list(self._mlps)
        if not self.layers:
            raise ValueError("this model has no offloaded layer; see offload and load_offloaded")

    @contextmanager
    def edit(
        self,
        layer: int | str,
        neurons: Neurons = None,
        positions: Iterable[int] | None = None,
        *,
        scale: Neurons = None,
        add: Neurons = None,
        all_threads: bool = False,
    ) -> Iterator[None]:
        """Sets `neurons`, then multiplies by `scale`, then adds `add`. An inner block acts after an outer one."""
        edit = Edit(neurons, scale, add, positions)
        with self._mlp(layer).edits.holding(edit, all_threads):
            yield
        edit.warn_if_it_missed(f"the edit of layer {layer}", all_threads)

    @contextmanager
    def record(
        self,
        layers: Layers = None,
        *,
        top_k: int | None = None,
        neurons: Sequence[int] | None = None,
        all_threads: bool = False,
    ) -> Iterator[Recording]:
        """Keeps each token's `top_k` activations by size (10 unless given), or those of `neurons`, after any edits."""
        names = chosen_layers(self.layers, layers)
        recorders = {name: Recorder({"top_k": top_k, "neurons": neurons}) for name in names}
        with ExitStack() as stack:
            for name, recorder in recorders.items():
                stack.enter_context(self._mlps[name].recorders.holding(recorder, all_threads))
            yield (seen := Recording(recorders))
        if not seen:
            warn_of_no_use("the recording", all_threads, stacklevel=4)

    @contextmanager
    def steer(
        self,
        coder: str,
        features: Neurons = None,
        positions: Iterable[int] | None = None,
        *,
        scale: Neurons = None,
        add: Neurons = None,
        all_threads: bool = False,
        client: Client | None = None,
        hook_point: str | None = None,
        centred: bool | None = None,
    ) -> Iterator[None]:
        """Like `edit`, for the features of the served sparse autoencoder `coder`, at its hook point.

        The model's activations move by what the change does to their reconstruction, so its error is kept.
        The last three arguments default to this model's client, and to what the coder's description says.
        """
        edit, client = Edit(features, scale, add, positions), client or next(iter(self._mlps.values())).client
        info = client.describe(coder)
        info["hook_point"] = hook_point or info["hook_point"]
        centred = info["centred_inputs"] if centred is None else centred
        if info.get("transcoder"):
            raise ValueError(
                f'"{coder}" is a transcoder, which writes to another place than it reads, and cannot steer'
            )
        if info["hook_point"] is None:
            raise ValueError(f'"{coder}" does not say where its inputs come from; give hook_point')
        if centred is None:
            raise ValueError(f'"{coder}" does not say whether its inputs had their mean taken out; give centred')
        with steering(self._model, client, info, edit, centred, all_threads):
            yield
        edit.warn_if_it_missed(f'the steering by "{coder}"', all_threads)

    def _mlp(self, layer: int | str) -> RemoteMLP:
        if str(layer) not in self._mlps:
            raise ValueError(f"layer {layer} is not offloaded; these are: {describe_layers(self.layers)}")
        return self._mlps[str(layer)]
