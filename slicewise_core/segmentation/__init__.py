"""Finding lesions: by threshold, or with a trained network."""
