"""Check, re-pack and run ModelOpt NVFP4 Wan and FLUX checkpoints on fused CUDA kernels."""

__version__ = "0.1.0"
