"""Repeats a published report on this machine, and says how far it agrees. See docs/replicate.md."""

from harness.replicate import runs
from harness.replicate.page import render
from harness.replicate.result import REPLICATION, read

__all__ = ["REPLICATION", "read", "render", "runs"]
