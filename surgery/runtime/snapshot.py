"""Tells whether a module is still the one whose launches were captured or recorded."""

import copy
import weakref

from torch import Tensor, nn

_LORA_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")
_PROCESSOR_SWITCHES = ("_attention_backend", "_parallel_config", "scale")


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


class Snapshot:
    """All that a capture bakes in: the module tree, tensor addresses, LoRA's and attention's switches.

    Walking the modules takes milliseconds, so the walk is done once and leaves flat lists of
    dictionaries and keys, which `holds` reads without a Python loop. No weight is kept alive.
    With `inside`, the root's own attributes are left out, so that it can own the snapshot.
    """

    def __init__(self, model: nn.Module, *, inside: bool = False) -> None:
        self.sized: list[dict] = []
        self.hooks: list[dict] = []
        self.scalars: list[Tensor] = []
        self.tensors: tuple[list[dict], list[str]] = ([], [])
        self.settings: tuple[list[dict], list[str]] = ([], [])
        for module in model.modules():
            state = {} if inside and module is model else vars(module)
            self.sized.append(state)  # hooks and compilation announce themselves with a new attribute
            if module is not model:
                self.hooks += (module._forward_hooks, module._forward_pre_hooks)
            if module._modules or isinstance(module, nn.ModuleDict):
                self.sized.append(module._modules)
            for members in (module._modules, module._parameters, module._buffers):
                self._watch(members, *members)
            self._watch(state, *state.keys() & {"forward", "_compiled_call_impl", "processor", "eps"})
            if isinstance(module, nn.Dropout):
                self._watch(state, "training")
            if "_active_adapter" in state:
                self._watch(state, "scaling", *_LORA_SWITCHES)
                if isinstance(scaling := state.get("scaling"), dict):
                    self._watch(scaling, *scaling)
                    # Hot swapping makes these tensors. A kernel gets one that is on the CPU as a constant.
                    self.scalars += (s for s in scaling.values() if isinstance(s, Tensor) and s.is_cpu)
            if hasattr(module, "processor"):
                self._watch(vars(module.processor), *_PROCESSOR_SWITCHES)
        self.sizes = list(map(len, self.sized))
        self.addresses = self._addresses()
        # Once freed, an address may come back as another tensor's.
        self.freed: list[weakref.ref] = []
        tensors = (owner[name] for owner, name in zip(*self.tensors, strict=True))
        self.storages = [weakref.ref(t.untyped_storage(), self.freed.append) for t in tensors if is_plain(t)]
        self.constants = list(map(float, self.scalars))
        self.values = [copy.copy(v) if isinstance(v, list) else v for v in map(dict.get, *self.settings)]

    def _watch(self, owner: dict, *keys: str) -> None:
        for key in keys:
            owners, names = self.tensors if isinstance(owner.get(key), Tensor) else self.settings
            owners.append(owner)
            names.append(key)

    def _addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, map(dict.get, *self.tensors)))  # type: ignore[arg-type]

    def holds(self) -> bool:
        try:
            return (
                not any(self.hooks)
                and not self.freed
                and list(map(len, self.sized)) == self.sizes
                and list(map(dict.get, *self.settings)) == self.values
                and self._addresses() == self.addresses
                and list(map(float, self.scalars)) == self.constants
            )
        except TypeError:  # a tensor has become something else
            return False
