"""What can be done with a model whose FFNs are remote."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal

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
    """A model's remote layers, whose names are in `layers`. Each method is for a `with` statement."""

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
        """Changes hidden neurons inside a `with` statement. An inner edit acts after an outer one.

        Args:
            layer: An offloaded layer's number or name.
            neurons: Sets neurons, as in {17: 0.0}.
            positions: The tokens to change. Defaults to all. A row's real tokens count from 0, cached ones too, and
                negative positions count back from its newest token.
            scale: Multiplies neurons, after they are set.
            add: Adds to neurons, after `scale`.
            all_threads: Applies to any thread's calls, as streaming needs, and not only to this thread's.

        Example:
            with remote.edit(3, scale={17: 2.0}, positions=[-1]):
                hf_model(**inputs)
        """
        edit = Edit(neurons, scale, add, positions)
        with self._mlp(layer).edits.holding(edit, all_threads, f"the edit of layer {layer}"):
            yield
        edit.warn_if_it_missed(f"the edit of layer {layer}", all_threads)

    @contextmanager
    def record(
        self,
        layers: Layers = None,
        *,
        top_k: int | None = None,
        neurons: Sequence[int] | None = None,
        by: Literal["activation", "attribution"] = "activation",
        all_threads: bool = False,
    ) -> Iterator[Recording]:
        """Records hidden activations, after any edits, inside a `with` statement.

        Args:
            layers: A list, or a selection such as "0,3-5". Defaults to every offloaded layer.
            top_k: How many of each token's activations to keep, by absolute value. Defaults to 10.
            neurons: The neurons to keep, in place of `top_k`.
            by: With "attribution", each value is the activation times its gradient, in the latest backward pass.
            all_threads: As for `edit`.

        Example:
            with remote.record(layers=[3], top_k=5) as seen:
                hf_model(**inputs)
            indices, values = seen[3]  # [batch, tokens, 5]
        """
        if by not in ("activation", "attribution"):
            raise ValueError(f'by is {by!r}; choose "activation" or "attribution"')
        names = chosen_layers(self.layers, layers)
        recorders = {name: Recorder({"top_k": top_k, "neurons": neurons}, by == "attribution") for name in names}
        with ExitStack() as stack:
            for name, recorder in recorders.items():
                stack.enter_context(self._mlps[name].recorders.holding(recorder, all_threads, "the recording"))
                stack.callback(recorder.close)
            yield (seen := Recording(recorders))
        if not seen and any(recorder.pieces for recorder in recorders.values()):
            raise RuntimeError('by="attribution" needs a backward pass inside the `with` statement')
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
        """Changes the features of a served sparse autoencoder, at its hook point, inside a `with` statement.

        The model's activations move by what the change does to their reconstruction, so its error is kept.

        Args:
            coder: The served autoencoder's name.
            features: Sets features, as in {1234: 0.0}.
            positions, scale, add, all_threads: As for `edit`.
            client: Where the coder is served. Defaults to this model's client.
            hook_point: TransformerLens's name for it, or a module's path. Defaults to the coder's description.
            centred: Whether the coder's inputs had their mean taken out. Defaults to the coder's description.

        Example:
            with remote.steer("sae", add={1234: 8.0}):
                hf_model.generate(**inputs)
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
        for mlp in self._mlps.values():
            mlp.edits.was_entered = True  # So that a checkpoint which would lose the steering is refused too.
        with steering(self._model, client, info, edit, centred, all_threads):
            yield
        edit.warn_if_it_missed(f'the steering by "{coder}"', all_threads)

    def _mlp(self, layer: int | str) -> RemoteMLP:
        if str(layer) not in self._mlps:
            raise ValueError(f"layer {layer} is not offloaded; these are: {describe_layers(self.layers)}")
        return self._mlps[str(layer)]
