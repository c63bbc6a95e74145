"""Where a backbone's layers and first weights come from."""
