"""The MoE layers of FP8 checkpoints, with their experts from expertd's arena."""

from expertd._library import Error
from expertd.checkpoint import Checkpoint

__all__ = ["Checkpoint", "Error"]
