"""The diffusers side: loading, the modules that stock code sees, LoRA, hooks, offloading and Ulysses."""
