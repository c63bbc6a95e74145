"""What lies where: folders, manifests and other layouts."""
