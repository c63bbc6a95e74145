"""What commands share: config, trainer, run folder, results and tracking."""
