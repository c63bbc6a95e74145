"""Finding lesions without a trained network."""
