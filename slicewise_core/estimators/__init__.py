"""scikit-learn-compatible heads, kernels and selectors."""
