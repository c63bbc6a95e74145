"""From a file to a scan."""
