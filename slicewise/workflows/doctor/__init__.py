"""`doctor`: name the devices and builds, and check the GPU against the CPU."""

from slicewise.workflows.doctor.builds import builds, problems
from slicewise.workflows.doctor.checks import Check, check_device

__all__ = ["Check", "builds", "check_device", "problems"]
