"""The block-scale layout of `surgery.formats`, over NumPy, so that the offline commands need no torch."""

import numpy as np

BLOCK = 16
TILE_ROWS = 128
TILE_BLOCKS = 4


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded_width(width: int) -> int:
    return round_up(width, TILE_BLOCKS * BLOCK)


def pad(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A contiguous `[rows, columns]`, with zeros below and to the right of `matrix`."""
    if matrix.shape == (rows, columns):
        return np.ascontiguousarray(matrix)
    return np.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))


def swizzle(scales: np.ndarray) -> np.ndarray:
    """Row-major uint8 `[rows, blocks]` to zero-padded 128x4 tiles."""
    rows, blocks = round_up(scales.shape[0], TILE_ROWS), round_up(scales.shape[1], TILE_BLOCKS)
    # A row's four scales in a tile stay together, so they move as one 32-bit word.
    words = pad(scales, rows, blocks).view(np.uint32).reshape(-1, 4, 32, blocks // TILE_BLOCKS)
    return np.ascontiguousarray(words.swapaxes(1, 3)).view(np.uint8).reshape(rows, blocks)


def unswizzle(scales: np.ndarray) -> np.ndarray:
    """The inverse of `swizzle`; the padding stays."""
    words = scales.view(np.uint32).reshape(-1, scales.shape[1] // TILE_BLOCKS, 32, 4)
    return np.ascontiguousarray(words.swapaxes(1, 3)).view(np.uint8).reshape(scales.shape)


def swap_nibbles(codes: np.ndarray) -> np.ndarray:
    return (codes * np.uint8(16)) | (codes >> 4)
