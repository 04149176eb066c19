"""Reports the zeros in a source that no exporter would have written."""

from collections.abc import Container, Iterator

import numpy as np

from surgery.checkpoint.files.tensors import Stored, Weights
from surgery.checkpoint.files.zeros import Stretch, ZeroRuns
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, Findings
from surgery.checkpoint.format import tiles
from surgery.checkpoint.source.block_scales import block_scale_bands
from surgery.checkpoint.source.layout import Matrix

FEWEST_BLOCKS = 32  # that contradict their scales, before a layer is reported
_SMALLEST_NORMAL = 0x08  # in E4M3. Some writers clamp block scales to it, and the codes may then be zero
_BLOCK_BYTES = tiles.BLOCK // 2
# Where a scale underflows to zero, writers leave codes of 0 or 6. Any other needs a scale to come about.
_HALFWAY = np.array([any(code & 7 not in (0, 7) for code in divmod(byte, 16)) for byte in range(256)])


def report_holes(
    weights: Weights, runs: ZeroRuns, orders: dict[Matrix, str], scaled: Container[str], findings: Findings
) -> None:
    """`scaled` names the codes that have a scale, which shows that they were not all zero."""
    matrices = {matrix.codes.name: matrix for matrix in orders}
    for file in weights.files:
        tensors = [tensor for tensor in weights.tensors.values() if tensor.file == file]
        size = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
        for stretch in runs.stretches(file, tensors):
            others = [tensor for tensor in stretch.tensors if tensor.name not in matrices]
            lost = [
                t
                for t in stretch.tensors
                if t.name in scaled and _lost_codes(stretch, t, matrices.get(t.name), orders)
            ]
            if lost or (others and stretch.is_hole(stretch.stop == size)):
                stretch.report((lost or others)[0], findings)
                continue
            for tensor in others:
                if len(tensor.shape) > 1 and len(stretch.within(tensor)) == tensor.nbytes:
                    remedy = "That is right for a layer that starts at zero and was not trained."
                    findings.add("note", file, tensor.name, "Every value is zero.", remedy)


def _lost_codes(stretch: Stretch, codes: Stored, matrix: Matrix | None, orders: dict[Matrix, str]) -> bool:
    """Whether the stretch covers codes whose scales say that they are not zero."""
    span = stretch.within(codes)
    if matrix is None:
        return len(span) == codes.nbytes
    width = codes.row_bytes
    rows = range(span.start // width, min(-(-span.stop // width), matrix.rows))
    seen = np.zeros(256, np.int64)
    for top, scales in _bands(matrix, orders[matrix], rows):
        places = np.add.outer((top + np.arange(len(scales))) * width, np.arange(matrix.blocks) * _BLOCK_BYTES)
        seen += np.bincount(scales[(places >= span.start) & (places < span.stop)], minlength=256)
    large = seen[_SMALLEST_NORMAL + 1 :]
    return int(large.sum() - large.max()) >= FEWEST_BLOCKS // 2  # a writer has one scale for its zero blocks


def report_zero_scales(matrix: Matrix, order: str, findings: Findings) -> None:
    """For a layer that has many block scales of zero. They are right if their blocks were all but zero."""
    lost, any_scale, width = 0, False, matrix.codes.row_bytes
    for top, scales in _bands(matrix, order, range(matrix.rows)):
        any_scale = any_scale or bool(scales.any())
        if not scales.all():
            codes = matrix.codes.read(top * width, (top + len(scales)) * width).reshape(len(scales), -1)
            blocks = codes[:, : matrix.blocks * _BLOCK_BYTES].reshape(*scales.shape, _BLOCK_BYTES)
            lost += int(_HALFWAY[blocks[scales == 0]].any(1).sum())
    if lost >= FEWEST_BLOCKS or not any_scale:
        cause = f"{lost:,} block scales are zero, though their blocks hold values."
        cause = cause if any_scale else "Every block scale is zero, so the whole weight is."
        findings.add("warning", matrix.scales.file, matrix.scales.name, cause, DOWNLOAD_AGAIN)


def _bands(matrix: Matrix, order: str, rows: range) -> Iterator[tuple[int, np.ndarray]]:
    """Row-major block scales, each piece with its first row."""
    top = rows.start
    if rows:
        for band, _ in block_scale_bands(matrix.scales, order == "swizzled", rows, matrix.blocks, True):
            yield top, band
            top += len(band)
