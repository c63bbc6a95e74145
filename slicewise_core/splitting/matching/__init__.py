"""Finding pairs of slices that show one picture or one head."""
