"""Network layers and small networks."""
