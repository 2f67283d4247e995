"""The mathematics of adaptation as plain functions: tensors in, a float32 scalar out."""

from dermadapt.losses.adversarial import domain_confusion, multilinear_map, reverse_gradient
from dermadapt.losses.confidence import certainty_weights, entropy, mcc
from dermadapt.losses.discrepancy import jmmd, mmd
from dermadapt.losses.norms import afn, bsp
from dermadapt.losses.precision import in_float32

__all__ = [
    "afn",
    "bsp",
    "certainty_weights",
    "domain_confusion",
    "entropy",
    "in_float32",
    "jmmd",
    "mcc",
    "mmd",
    "multilinear_map",
    "reverse_gradient",
]
