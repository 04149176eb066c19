"""Makes an op of a kernel and its reference: quick to launch, and known to `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from surgery import torch_private
from surgery.cuda import driver, recording, rehearsal
from surgery.cuda.launch import Launched
from surgery.cuda.prepared import PreparedLaunch
from surgery.ops.signature import Signature

MAX_LAYOUTS = 1024  # for each op
_LIBRARY = torch.library.Library("surgery", "FRAGMENT")


def launches_directly(x: Tensor) -> bool:
    """Eager CUDA calls skip the dispatcher, which would cost as much as the launch."""
    return not is_compiling() and type(x) in (Tensor, torch.nn.Parameter) and x.is_cuda


class Op:
    """`surgery::<name>`, with the signature of `reference`.

    An op returns nothing, and so needs no shape function: it writes into the tensors that `writes` names,
    which the caller allocated. `launch` checks its arguments and starts the kernels. If it did nothing
    else, it returns their launches, which then serve all calls with equal constants and equal layouts.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., None],
        launch: Callable[..., Launched | list[Launched] | None],
        writes: tuple[str, ...],
    ) -> None:
        self._launch, self._signature = launch, Signature(reference)
        self.prepared: dict[tuple, PreparedLaunch] = {}

        def exactly(*arguments: Any) -> None:
            with torch.autocast("cpu", enabled=False):  # which would round a reference's FP32 sums to 16 bits
                reference(*arguments)

        _LIBRARY.define(f"{name}({self._signature.schema(writes)}) -> ()")
        _LIBRARY.impl(name, lambda *flat: exactly(*self._signature.rebuild(flat)), "CPU")
        _LIBRARY.impl(name, lambda *flat: self.launch(*self._signature.rebuild(flat)), "CUDA")
        torch.library.register_fake(f"surgery::{name}", self._without_values, lib=_LIBRARY)
        self._op = getattr(torch.ops.surgery, name).default

    def _without_values(self, *flat: Any) -> None:
        """For the fake tensors of `torch.compile`, and the meta tensors of a rehearsal."""
        if rehearsal.current.gpu is not None:
            rehearsal.launch(lambda *flat: self._launch(*self._signature.rebuild(flat)), *flat)

    def on(self, x: Tensor) -> Callable[..., None]:
        """The function to call for arguments that are on `x`'s device."""
        if not launches_directly(x):
            return self.dispatch
        return self.launch if recording.current.recorder is None else self._launch_unobserved

    def dispatch(self, *arguments: Any) -> None:
        with torch.no_grad():
            self._op(*self._signature.flatten(*arguments))

    def _launch_unobserved(self, *arguments: Any) -> None:
        """Launch code reads no values, and a recording's mode would see its every look at a shape."""
        with torch_private.outside_function_modes():
            self.launch(*arguments)

    def launch(self, *arguments: Any) -> None:
        key, addresses, misaligned = self._signature.describe(*arguments)
        if misaligned:
            key += tuple(address & 15 for address in addresses)
        known = self.prepared.get(key)
        if known is not None and known.start(addresses):
            return
        launched = self._check_and_launch(arguments)
        if launched is not None and (known is None or known.sound):
            if len(self.prepared) >= MAX_LAYOUTS:
                self.prepared = dict(list(self.prepared.copy().items())[MAX_LAYOUTS // 2 :])
            launches = launched if isinstance(launched, list) else [launched]
            self.prepared[key] = PreparedLaunch(launches, self._signature.tensors(*arguments))

    def _check_and_launch(self, arguments: tuple) -> Launched | list[Launched] | None:
        first = next(tensor for tensor in self._signature.flatten(*arguments) if isinstance(tensor, Tensor))
        if not first.is_cuda or driver.is_current(first.get_device()):
            return self._launch(*arguments)
        with driver.made_current(first.get_device()):  # encoding a tensor map needs a context too
            return self._launch(*arguments)
