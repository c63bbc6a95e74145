"""Shipped recipes, overlays and sweeps; installed as `slicewise.configs`."""
