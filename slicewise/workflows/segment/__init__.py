"""`segment`: a mask for every slice and volume, by threshold or from a checkpoint."""

from slicewise.workflows.segment.names import mask_names
from slicewise.workflows.segment.run import segment

__all__ = ["mask_names", "segment"]
