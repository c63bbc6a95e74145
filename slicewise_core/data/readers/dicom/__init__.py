"""DICOM: pydicom reads tags and frames, and dcm2niix says which frames form a volume."""
