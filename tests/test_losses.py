import json
import math
from itertools import permutations, product

import pytest
import torch
from helpers import SHARED, STRATEGIES, needs_shared
from torch import nn

from dermadapt import Context, Outputs, losses
from dermadapt.strategies import AFN, BSP, CDAN, DAN, DANN, JAN, MCC

NAMES = ["source_features", "target_features", "source_logits", "target_logits"]
STRENGTH = math.tanh(500 / 2000)


def adversarial(strategy, weight):
    """The strategy at step 500 of 20,000, with one linear layer as its discriminator."""
    strategy.setup(Context(feature_width=2, num_classes=2))
    del strategy.discriminator[:]
    strategy.discriminator.append(layer := nn.Linear(len(weight), 1, bias=False))
    layer.weight.data = weight[None]
    strategy.progress = 500 / 20_000
    return strategy


def ours(name, fs, ft, ls, lt, dann_weight, cdan_weight):
    if name == "bsp":
        return losses.bsp(fs, ft)
    strategy = {
        "mmd": DAN,
        "mmd_linear": lambda: DAN(linear=True),
        "jmmd": JAN,
        "dann": lambda: adversarial(DANN(), dann_weight),
        "cdan": lambda: adversarial(CDAN(), cdan_weight),
        "cdan_entropy": lambda: adversarial(CDAN(entropy=True), cdan_weight),
        "mcc": MCC,
        "afn": lambda: AFN(weight=1),
    }[name]()
    return strategy(Outputs(fs, ls), Outputs(ft, lt))


def by_formula(name, fs, ft, ls, lt, dann_weight, cdan_weight):
    """The same losses a sample at a time, straight from their definitions."""
    f, p, n = torch.cat([fs, ft]), torch.cat([ls, lt]).softmax(1), len(fs)
    s, t = range(n), range(n, len(f))
    scale = sum((a - b).square().sum() for a, b in product(f, f)).detach() / len(f) ** 2

    def k(i, j):
        gap = (f[i] - f[j]).square().sum()
        value = sum(torch.exp(-gap / (2 * a * scale)) for a in (1 / 8, 1 / 4, 1 / 2, 1, 2))
        joint = torch.exp(-(p[i] - p[j]).square().sum() / (2 * 0.92**2))
        return value * joint if name == "jmmd" else value

    def mean(values):
        return torch.stack(list(values)).mean()

    def certainty(probabilities):
        weights = 1 + torch.exp((probabilities * probabilities.log()).sum(1)).detach()
        return weights / weights.mean()

    if name in ("mmd", "jmmd"):
        within = sum(mean(k(i, j) for i, j in permutations(side, 2)) for side in (s, t))
        return within - 2 * mean(k(i, j) for i, j in product(s, t))
    if name == "mmd_linear":
        pairs = [(i, (i + 1) % n) for i in s]
        return mean(k(i, j) + k(n + i, n + j) - k(i, n + j) - k(j, n + i) for i, j in pairs)
    if name == "bsp":
        return torch.linalg.svdvals(fs)[0] ** 2 + torch.linalg.svdvals(ft)[0] ** 2
    if name == "afn":
        return sum(mean((x.norm() - x.norm().detach() - 1) ** 2 for x in d) for d in (fs, ft))
    if name == "mcc":
        q = (lt / 2.5).softmax(1)
        confusion = q.T @ torch.diag(certainty(q)) @ q
        confusion = confusion / confusion.sum(1, keepdim=True)
        return (confusion.sum() - confusion.trace()) / len(confusion)
    f.register_hook(lambda gradient: -STRENGTH * gradient)
    joint = torch.stack([torch.outer(a.detach(), b).flatten() for a, b in zip(p, f, strict=True)])
    guess = (f @ dann_weight if name == "dann" else joint @ cdan_weight).sigmoid()
    each = -torch.cat([guess[:n], 1 - guess[n:]]).log()
    return (each * certainty(p)).mean() if name == "cdan_entropy" else each.mean()


LOSSES = ["mmd", "mmd_linear", "jmmd", "dann", "cdan", "cdan_entropy", "bsp", "mcc", "afn"]


def with_gradients(function, name, inputs):
    leaves = [inputs[key].clone().requires_grad_() for key in NAMES]
    value = function(name, *leaves, inputs["dann_weight"], inputs["cdan_weight"])
    gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    return value.detach(), dict(zip(NAMES, gradients, strict=True))


@needs_shared
@pytest.mark.parametrize("name", LOSSES)
def test_agrees_with_the_library_that_the_study_used(name):
    for case in json.loads((SHARED / "reference/losses.json").read_text()):
        inputs = {key: torch.tensor(value) for key, value in case["inputs"].items()}
        value, gradients = with_gradients(ours, name, inputs)
        assert value.item() == pytest.approx(case["losses"][name]["value"], rel=1e-5)
        for key, expected in case["losses"][name]["gradients"].items():
            assert (gradients[key] - torch.tensor(expected)).norm() <= 1e-5 * gradients[key].norm()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LOSSES)
def test_agrees_with_its_definition(name, seed):
    torch.manual_seed(seed)
    n, d, c = 3 + seed, 7 - seed, 2 + seed
    shapes = [(n, d), (n, d), (n, c), (n, c), (d,), (c * d,)]
    keys = [*NAMES, "dann_weight", "cdan_weight"]
    inputs = {k: torch.randn(s, dtype=torch.float64) for k, s in zip(keys, shapes, strict=True)}
    torch.testing.assert_close(
        with_gradients(ours, name, inputs), with_gradients(by_formula, name, inputs)
    )


def test_bsp_needs_no_eigensolver_on_an_apple_gpu():
    class OnAppleGPU(torch.Tensor):
        is_mps = True

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function is not torch.linalg.eigh, "not implemented for this device"
            result = super().__torch_function__(function, types, args, kwargs)
            return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result

    features = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    moved = features.as_subclass(OnAppleGPU)
    assert losses.bsp(moved, moved) == losses.bsp(features, features)


def test_bsp_is_dann_plus_its_penalty():
    torch.manual_seed(0)
    source, target = (Outputs(torch.randn(4, 3), torch.randn(4, 2)) for _ in range(2))
    plain, penalised = (adversarial(kind(), torch.ones(3)) for kind in (DANN, BSP))
    penalty = 2e-4 * losses.bsp(source.features, target.features)
    torch.testing.assert_close(penalised(source, target), plain(source, target) + penalty)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", [0.0, 300.0])
@pytest.mark.parametrize("name", sorted(set(STRATEGIES) - {"MeanTeacher"}))
def test_finite_on_identical_features_saturated_logits_and_unequal_batches(name, fill, dtype):
    strategy = STRATEGIES[name]()
    strategy.setup(Context(6, 2, target_size=3, network=nn.Linear(1, 1)))
    strategy.progress = 0.5
    features = torch.full((8, 6), fill, dtype=dtype, requires_grad=True)
    logits = torch.tensor([[3e4, -3e4]] * 8, dtype=dtype, requires_grad=True)
    source = Outputs(features[:5], logits[:5], labels=torch.tensor([0, 1, 0, 1, 1]))
    target = Outputs(features[5:], logits[5:], index=torch.arange(3))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = strategy(source, target)
    assert loss.dtype == torch.float32 and loss.isfinite()
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, [features, logits], materialize_grads=True)
        assert all(gradient.isfinite().all() for gradient in gradients)


def test_plain_functions_widen_half_precision_and_check_their_input():
    features = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.autocast("cpu"):
        halved = (
            losses.mmd(features, -features),
            losses.bsp(features, features),
            losses.mcc(features),
        )
    wide = features.float()
    assert halved == (losses.mmd(wide, -wide), losses.bsp(wide, wide), losses.mcc(wide))
    with pytest.raises(ValueError, match="at least two"):
        losses.mmd(wide[:1], wide)
