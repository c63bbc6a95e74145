"""The callbacks that every recipe brings to its Trainer, and those that `slicewise fit` adds."""
