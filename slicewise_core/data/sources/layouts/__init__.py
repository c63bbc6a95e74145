"""What the names of folders and files mean: classes, splits, patients and masks."""
