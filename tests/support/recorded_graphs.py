"""CUDA graphs for the CPU, so that the logic around them is tested everywhere.

Like a real capture, a recording keeps operators, constants and storages, and runs no Python of the model's.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from surgery.engine import graphs


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view and torch._C._is_alias_of(args[0], tree_leaves(result)[0])):
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)

    def pool(self):
        return None


@contextlib.contextmanager
def recorded_graphs():
    stream = mock.Mock()
    stand_ins = dict(
        CUDAGraph=RecordedGraph,
        graph=lambda graph, *args, **kwargs: graph,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
        device=contextlib.nullcontext,
    )
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(graphs, "can_capture", lambda _: True),
    ):
        yield
