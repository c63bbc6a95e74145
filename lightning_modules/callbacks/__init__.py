"""The callbacks that every recipe brings to its Trainer, and those that a run may add."""
