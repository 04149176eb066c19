"""Compares the results of a GEMM's rivals on a real call, before their times are believed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError
from surgery.ops import store
from surgery.ops.gemm.methods import Method
from surgery.ops.gemm.problem import Call
from surgery.ops.records import Destination, Operand

# Sound kernels differ in last bits, which moves a few codes in a hundred by a whole step. A faulty one gets
# tiles wrong. So what counts is the share of values in a small square that are far apart.
_SQUARE, _FAR, _MOST = 64, 0.05, 0.25
_ROWS = 16 * formats.TILE_ROWS  # at a time, which bounds the FP32 copies


def require(call: Call, first: Method, *others: Method) -> None:
    """Raises `KernelError` unless all compute the same."""
    first.run(call)
    for method in others:
        # In every form these bytes are NaN or huge, so a value that is never written differs too.
        parts = [None if part is None else torch.empty_like(part) for part in call.out[:3]]
        for part in filter(torch.is_tensor, parts):
            part.view(torch.uint8).fill_(0x7F)
        out = call.out._replace(dense=parts[0], codes=parts[1], block_scales=parts[2])
        method.run(call._replace(out=out))
        if (share := _worst_share(call.out, out, call.epilogue.width(len(call.weight.codes)))) > _MOST:
            raise KernelError(
                f"The GEMMs {first.name!r} and {method.name!r} disagree on {share:.0%} of a tile, for "
                f"{list(call.x.data.shape)} x {list(call.weight.codes.shape)}. Find the sound one with "
                '`surgery verify` and gemm="fixed", "triton" or "cublas". '
                "Please report this with `surgery doctor`."
            )


def _worst_share(a: Destination, b: Destination, columns: int) -> float:
    shares = []
    for start in range(0, a.operand.data.shape[:2].numel(), _ROWS):
        for x, y in zip(_values(a, start, columns), _values(b, start, columns), strict=True):
            floor = x.abs().nan_to_num(0, 0, 0).mean()
            far = ((x - y).abs() > _FAR * (x.abs() + floor)) | (x.isnan() != y.isnan())
            padded = F.pad(far.float(), (0, -columns % _SQUARE, 0, -len(far) % _SQUARE))
            shares.append(F.avg_pool2d(padded[None], _SQUARE).max())
    return torch.stack(shares).max().item()


def _values(out: Destination, start: int, columns: int) -> list[Tensor]:
    """Some rows of each form that `out` holds."""
    rows, forms = slice(start, start + _ROWS), []
    if out.dense is not None:
        forms.append(out.dense.flatten(0, 1)[rows].float())
    if out.codes is not None:
        scales = None if out.block_scales is None else out.block_scales[rows]
        forms.append(store.decode(Operand(None, out.codes.flatten(0, 1)[None, rows], scales))[0])
    return [form[:, out.column : out.column + columns] for form in forms]
