"""Turns generators into machine code in this process. Each is compiled once, when it is first wanted, and kept."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from llvmlite import binding

from .code import Code
from .target import Target
from .values import Type

_LOCK = threading.RLock()  # LLVM's global context is not safe to share between threads.


class Compiler:
    def __init__(self, target: Target) -> None:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        self.target = target
        self._addresses: dict[Hashable, int] = {}
        self._machine = self._new_machine()

    def function(self, generator: Callable[..., None], parameters: Sequence[Type], *options: Hashable) -> int:
        """The address of what `generator(code, *options)` emits."""
        with _LOCK:
            if (key := (generator, options)) not in self._addresses:
                name = f"kernel_{len(self._addresses)}"
                code = Code(self.target, name, parameters)
                generator(code, *options)
                self._addresses[key] = self._link(self._machine.emit_object(self._optimised(code.finish())), name)
            return self._addresses[key]

    def _optimised(self, text: str) -> Any:
        """The generators do their own unrolling and vectorising, so a few quick passes are enough."""
        module = binding.parse_assembly(text)
        module.data_layout = str(self._machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, binding.create_pass_builder(self._machine, binding.create_pipeline_tuning_options()))
        return module

    def _link(self, object_code: bytes, name: str) -> int:
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))

    @functools.cached_property
    def _engine(self) -> Any:
        binding.check_jit_execution()  # It raises OSError where a policy forbids executable memory.
        return binding.create_mcjit_compiler(binding.parse_assembly(""), self._new_machine())

    def _new_machine(self) -> Any:
        features = [f"+{name}" for name in sorted(self.target.features)] + [
            f"-{name}" for name in sorted(self.target.absent)
        ]
        family = binding.Target.from_triple(self.target.triple)
        return family.create_target_machine(self.target.cpu, ",".join(features), jit=True)


@functools.cache
def compiler_for(target: Target) -> Compiler:
    """Compilers are never dropped, since a sleeping thread may be inside their code."""
    return Compiler(target)
