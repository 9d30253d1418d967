"""The Lightning callbacks: hooks over the plain PyTorch modules."""

from importlib import import_module

from lightning_utilities.core import rank_zero

# The callbacks need both of Lightning's namespaces, and importing either takes over the logger that they share. It goes
# back to the one that the user imported, or their logging settings would stop working.
_users_logger = rank_zero.log
import_module("pytorch_lightning")
import_module("lightning.pytorch")
if _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger
