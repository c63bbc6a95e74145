"""Pure batched tensor functions that serve CPU and CUDA alike."""
