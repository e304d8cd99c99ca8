"""What is used of Opacus, imported so that it leaves the user's logging alone."""

import logging

# Opacus gives the root logger a handler unless it has one, and Flower's lines then print twice.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus.grad_sample import GradSampleModule
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
    from opacus.grad_sample.gsm_base import AbstractGradSampleModule
    from opacus.layers import DPGRU, DPLSTM, DPRNN
finally:
    logging.root.removeHandler(_placeholder)

__all__ = [
    "DPGRU",
    "DPLSTM",
    "DPRNN",
    "AbstractGradSampleModule",
    "GradSampleModule",
    "ft_compute_per_sample_gradient",
    "prepare_layer",
]
