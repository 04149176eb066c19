"""Launches that are kept for tensors of the same layouts, which spares an op its checks and its sums."""

import itertools
import threading
from collections.abc import Sequence

from torch import Tensor

from surgery import torch_private
from surgery.cuda import driver, recording
from surgery.cuda.launch import Launched, MovableLaunch
from surgery.cuda.recording import Place


class PreparedLaunch:
    """`tensors` are the op's arguments. `sound`: its kernels touched nothing else, such as a copy."""

    def __init__(self, launches: Sequence[Launched], tensors: Sequence[Tensor | None]) -> None:
        self._spans = [range(0) if tensor is None else _span(tensor) for tensor in tensors]
        self.sound = True
        self._launches = [MovableLaunch.of(launched, self._locate) for launched in launches]
        self._device = self._launches[0].device
        # An address inside two tensors could be meant for either, so those have to keep their distance.
        self._ties = [
            (i, j, a.start - b.start)
            for (i, a), (j, b) in itertools.combinations(enumerate(self._spans, 1), 2)
            if a.start < b.stop and b.start < a.stop
        ]
        self._lock = threading.Lock()

    def _locate(self, address: int) -> Place:
        for index, span in enumerate(self._spans, 1):
            if address in span:
                return Place(index, address - span.start)
        self.sound &= not address
        return Place(0, address)

    def start(self, addresses: Sequence[int]) -> bool:
        """`addresses` are a zero and then the tensors'. False if the op has to start its kernels itself."""
        for i, j, distance in self._ties:
            if addresses[i] - addresses[j] != distance:
                return False
        if not (self.sound and driver.is_current(self._device)):
            return False
        stream, recorder = torch_private.stream_handle(self._device), recording.current.recorder
        with self._lock:
            for launch in self._launches:
                launch.start(addresses, stream)
                if recorder is not None:
                    recorder.add_launch(launch.relocated(addresses, recorder.locate))
        return True


def _span(x: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize)
