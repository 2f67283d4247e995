"""Several strategies as one: their losses sum, and their necks and phases must agree."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from dermadapt import strategies
from dermadapt.errors import InputError, short_list
from dermadapt.strategies.base import Neck, Outputs, Phase, Strategy


def built_in() -> dict[str, type[Strategy]]:
    """The package's strategies by name."""
    found = {name: getattr(strategies, name) for name in strategies.__all__}
    return {n: c for n, c in found.items() if issubclass(c, Strategy) and c is not Strategy}


def by_name(name: str) -> type[Strategy]:
    """A built-in strategy, in any case."""
    for known, strategy in built_in().items():
        if known.lower() == name.strip().lower():
            return strategy
    raise InputError(
        f"There is no strategy {name!r}. Choose from {short_list(built_in(), 30)}, "
        "or give your own class by its class_path, such as my_file.MyStrategy."
    )


class Combination(nn.ModuleDict):
    """A run's strategies, under the names by which their losses are logged."""

    def __init__(self, given: Strategy | str | Sequence[Strategy | str] | None) -> None:
        super().__init__()
        listed = given if isinstance(given, list | tuple) else [given]
        for one in [item for item in listed if item is not None] or ["SourceOnly"]:
            strategy = by_name(one)() if isinstance(one, str) else one
            if not isinstance(strategy, Strategy):
                raise InputError(f"{one!r} is not a strategy. Pass an instance, such as DANN().")
            name = type(strategy).__name__
            self[f"{name}_{len(self) + 1}" if name in self else name] = strategy
        self.phases = self._agreed_phases()

    def each(self) -> Iterator[Strategy]:
        """The strategies, in order."""
        return (cast(Strategy, module) for module in self.values())

    def neck(self) -> Neck | None:
        """The neck that the strategies prescribe, if any does."""
        necks = {type(s).__name__: s.neck for s in self.each() if s.neck is not None}
        if len(set(necks.values())) > 1:
            raise InputError(
                f"{' and '.join(necks)} prescribe different necks. Choose one yourself with "
                "DomainAdapter(neck=Neck(...)) or --model.neck.width, or drop a strategy."
            )
        return next(iter(necks.values()), None)

    def source_network(self, network: nn.Module) -> nn.Module:
        """The network that encodes the source while the run adapts."""
        return next(
            (n for s in self.each() if (n := s.source_network(network)) is not network), network
        )

    def source_weights(self, source: Outputs) -> Tensor | float:
        """The product of the strategies' weights on the source samples."""
        weights = (s.source_weights(source) for s in self.each())
        return math.prod((w for w in weights if w is not None), start=1.0)

    def losses(self, source: Outputs, target: Outputs) -> dict[str, Tensor]:
        """Each strategy's weighted loss."""
        # A constant such as `torch.tensor(0.0)` is on the CPU, wherever the others are.
        losses = {
            name: torch.as_tensor(strategy(source, target), device=source.logits.device)
            for name, strategy in self.items()
            if strategy.uses_target
        }
        if wrong := [name for name, loss in losses.items() if loss.numel() != 1]:
            raise InputError(
                f"The loss of {short_list(wrong)} must be one number. Take its mean()."
            )
        return {name: loss.reshape(()) for name, loss in losses.items()}

    def _agreed_phases(self) -> tuple[Phase, ...]:
        stated = {
            name: tuple(s.phases) for name, s in zip(self, self.each(), strict=True) if s.phases
        }
        if len(set(stated.values())) > 1:
            raise InputError(
                f"{' and '.join(stated)} prescribe different phases. Drop one of them, or set "
                "their `phases` attributes to the same value before combining them."
            )
        phases = next(iter(stated.values()), (Phase(),))
        shares = [phase.share for phase in phases]
        if min(shares) < 0 or not math.isclose(sum(shares), 1):
            raise InputError(
                f"Phases' shares must be positive and sum to 1, not {short_list(shares)}."
            )
        if not all(phase.adapts or phase.supervised for phase in phases):
            raise InputError("A phase has no loss. Set its `adapts` or its `supervised`.")
        return phases
