"""From listed files to studies, and to a table with a row for each of their slices."""
