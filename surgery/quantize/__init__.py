"""Calibrates an unquantized pipeline with NVIDIA ModelOpt, and re-packs what it exports."""

from surgery.quantize.pipeline import quantize_pipeline
from surgery.quantize.source import quantize_source

__all__ = ["quantize_pipeline", "quantize_source"]
