"""Heat maps and feature rankings."""
