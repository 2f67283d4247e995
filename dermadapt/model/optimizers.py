"""The study's optimiser, or the user's, with a slower backbone and a schedule over the phases."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dermadapt.model.schedules import Timeline
from dermadapt.plain import plain

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


@dataclass(frozen=True)
class Optimization:
    """The settings that `DomainAdapter` documents."""

    optimizer: OptimizerFactory | None
    lr: float | None
    backbone_lr_scale: float
    schedule: Callable[[float], float]

    def build(
        self, backbone: nn.Module, fresh: Iterable[nn.Module], timeline: Timeline, fused: bool
    ) -> tuple[Optimizer, LambdaLR]:
        """An optimiser over the pretrained and the fresh layers, and its scheduler."""
        slow = [p for p in backbone.parameters() if p.requires_grad]
        fast = [p for p in nn.ModuleList(fresh).parameters() if p.requires_grad]
        groups = [{"params": fast}, *([{"params": slow}] if slow else [])]
        optimizer = self.optimizer(groups) if self.optimizer else _study_sgd(groups, fused)
        in_backbone = set(slow)
        _split_groups(optimizer, in_backbone)
        for group in optimizer.param_groups:
            # A NumPy number here would make the checkpoint unsafe to load.
            group.update({key: plain(value) for key, value in group.items() if key != "params"})
            scale = 1 if in_backbone.isdisjoint(group["params"]) else self.backbone_lr_scale
            group["lr"] = scale * (group["lr"] if self.lr is None else self.lr)

        def factor(step: int) -> float:
            phase, progress, _ = timeline.at(step)
            return float(phase.rate * self.schedule(progress))

        return optimizer, LambdaLR(optimizer, factor)


def _split_groups(optimizer: Optimizer, backbone: set[nn.Parameter]) -> None:
    """ImageSet the backbone from the fresh layers again, where the optimiser has regrouped them."""
    for group in list(optimizer.param_groups):
        slow = [p for p in group["params"] if p in backbone]
        if 0 < len(slow) < len(group["params"]):
            group["params"] = [p for p in group["params"] if p not in backbone]
            optimizer.add_param_group({**group, "params": slow})


def _study_sgd(groups: list[dict[str, Any]], fused: bool) -> SGD:
    sgd = SGD(groups, lr=0.01, momentum=0.9, weight_decay=1e-3, nesterov=True, fused=fused)
    # The fused kernel cannot start some parameters later than others, as phases do.
    for group in groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
