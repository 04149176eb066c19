"""Tells the user of a model that does not fit the GPU which offloading to use."""

import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from surgery.errors import SurgeryError

Loader = TypeVar("Loader", bound=Callable[..., Any])
_REMEDY = (
    "The weights do not fit the GPU's free memory. Load with device='cpu', and then offload: "
    "pipe.enable_model_cpu_offload() keeps one component on the GPU at a time. If one transformer is too "
    "large for that, transformer.enable_group_offload(torch.device('cuda'), offload_type='block_level', "
    "num_blocks_per_group=1, use_stream=True) keeps two of its blocks there."
)


class DoesNotFit(SurgeryError, torch.OutOfMemoryError):
    pass


def advises_offloading(load: Loader) -> Loader:
    @functools.wraps(load)
    def advised(*args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        except DoesNotFit:
            raise
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(
                error.__traceback__
            )  # they hold what was loaded, and the user will try again
            raise DoesNotFit(f"{_REMEDY}\n{error}") from error

    return cast(Loader, advised)
