"""Adaptation methods. Each is a `Strategy`, and a list of them adds up."""

from dermadapt.strategies.adda import ADDA
from dermadapt.strategies.afn import AFN
from dermadapt.strategies.base import Context, Neck, Outputs, Phase, Strategy, Survey
from dermadapt.strategies.batch_norm_only import BatchNormOnly
from dermadapt.strategies.bsp import BSP
from dermadapt.strategies.cdan import CDAN
from dermadapt.strategies.dan import DAN
from dermadapt.strategies.dann import DANN
from dermadapt.strategies.iwdan import IWDAN
from dermadapt.strategies.jan import JAN
from dermadapt.strategies.mcc import MCC
from dermadapt.strategies.neighbours import Neighbours
from dermadapt.strategies.parts import FrozenCopy
from dermadapt.strategies.source_only import SourceOnly

__all__ = [
    "ADDA",
    "AFN",
    "BSP",
    "CDAN",
    "DAN",
    "DANN",
    "IWDAN",
    "JAN",
    "MCC",
    "BatchNormOnly",
    "Context",
    "FrozenCopy",
    "Neck",
    "Neighbours",
    "Outputs",
    "Phase",
    "SourceOnly",
    "Strategy",
    "Survey",
]
