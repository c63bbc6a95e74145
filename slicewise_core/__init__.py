"""The library under Slicewise. It imports neither Lightning nor W&B."""
