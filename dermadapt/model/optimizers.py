"""The study's optimiser, or the user's, with a lower learning rate for the backbone."""

from collections.abc import Callable, Iterable, Set

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dermadapt.plain import plain

OptimizerFactory = Callable[[Iterable], Optimizer]  # type: ignore[type-arg]


def build_optimizer(
    factory: OptimizerFactory | None,
    backbone: nn.Module,
    new_layers: Iterable[nn.Module],
    lr: float | None,
    backbone_lr_scale: float,
    fused: bool,
) -> Optimizer:
    """An optimiser over all that trains.

    Args:
        factory: Makes an optimiser from parameter groups. By default, the study's SGD.
        backbone: The pretrained layers.
        new_layers: The neck, the head and the strategies.
        lr: The learning rate, if not the optimiser's own.
        backbone_lr_scale: The backbone's learning rate as a fraction of that.
        fused: Whether the study's SGD may use its fused kernel.
    """
    slow = [p for p in backbone.parameters() if p.requires_grad]
    fast = [p for p in nn.ModuleList(new_layers).parameters() if p.requires_grad]
    groups = [{"params": fast}, *([{"params": slow}] if slow else [])]
    optimizer = factory(groups) if factory else _study_sgd(groups, fused)
    in_backbone = set(slow)
    _split_groups(optimizer, in_backbone)
    for group in optimizer.param_groups:
        # A NumPy number here would make the checkpoint unsafe to load.
        group.update({key: plain(value) for key, value in group.items() if key != "params"})
        scale = 1 if in_backbone.isdisjoint(group["params"]) else backbone_lr_scale
        group["lr"] = scale * (group["lr"] if lr is None else lr)
    return optimizer


def change_learning_rate(
    scheduler: object, backbone: nn.Module, lr: float, backbone_lr_scale: float
) -> None:
    """Go on from where the schedule is, under another learning rate."""
    if not isinstance(scheduler, LambdaLR):
        return  # A callback has put its own schedule in place.
    in_backbone = set(backbone.parameters())
    for number, group in enumerate(scheduler.optimizer.param_groups):
        scale = 1 if in_backbone.isdisjoint(group["params"]) else backbone_lr_scale
        group["initial_lr"] = scheduler.base_lrs[number] = scale * lr
        group["lr"] = scale * lr * scheduler.lr_lambdas[number](scheduler.last_epoch)


def _split_groups(optimizer: Optimizer, backbone: Set[nn.Parameter]) -> None:
    """Separate the backbone from the new layers again, where the optimiser has regrouped them."""
    for group in list(optimizer.param_groups):
        slow = [p for p in group["params"] if p in backbone]
        if 0 < len(slow) < len(group["params"]):
            group["params"] = [p for p in group["params"] if p not in backbone]
            optimizer.add_param_group({**group, "params": slow})


def _study_sgd(groups: list[dict[str, list[nn.Parameter]]], fused: bool) -> SGD:
    sgd = SGD(groups, lr=0.01, momentum=0.9, weight_decay=1e-3, nesterov=True, fused=fused)
    # The fused kernel cannot start some parameters later than others, as phases do.
    for group in groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
