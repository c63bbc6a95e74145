"""The path by which checkpoints and run configs name the segmenter."""

from slicewise_core.segmentation.solidity import SoliditySegmenter

__all__ = ["SoliditySegmenter"]
