"""Secure aggregation and patient-level differential privacy for Flower."""

from pathlib import Path

__all__ = ["__version__"]
__version__ = "0.2.0"

# In a checkout, strategies/, clients/ and simulations/ lie beside this folder, not inside it.
_root = Path(__file__).resolve().parent.parent
if not (Path(__file__).parent / "strategies").is_dir():
    __path__.append(str(_root))
