"""`surgery verify`: fused against unfused, and a quantized model against its original."""
