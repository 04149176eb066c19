"""`surgery verify`: the kernels against plain PyTorch, and a quantized model against its original."""
