"""`adapt` errs towards a second look: its threshold, its check for harm, and its warnings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_ADAPT, noise, table_of, tiny_data, write_odd_pictures
from PIL import Image, ImageFilter
from scipy.special import expit, logit
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from dermadapt import adapt, classify
from dermadapt.data.cameras import random_camera
from dermadapt.data.synthetic import draw_lesion, photograph, write_clinics
from dermadapt.evaluation.criteria import expected_auroc
from dermadapt.model.screen import WARNINGS, Screen, sharpness, warning_numbers
from dermadapt.reading.cancers import is_cancer
from dermadapt.workflows.adapt.decision import choose_threshold
from dermadapt.workflows.adapt.heads import RidgeHeads
from dermadapt.workflows.adapt.neighbours import expected_change
from dermadapt.workflows.adapt.sampling import limit_classes


def with_recipe(**changes):
    return {**TINY_ADAPT, "recipe": replace(TINY_ADAPT["recipe"], **changes)}


def simulated_clinic(rng, count, prevalence, separation, shift=0.0):
    """Logits for (melanoma, nevus), calibrated but for the shift, and the labels."""
    is_case = rng.random(count) < prevalence
    odds = separation * rng.normal(separation * (is_case - 0.5)) + shift
    return np.stack([odds, np.zeros(count)], 1), (~is_case).astype(int)


@pytest.mark.parametrize("shift", [0, -2, -6])
@pytest.mark.parametrize("prevalence", [0.03, 0.3])
def test_the_sensitivity_survives_a_camera_that_lowers_every_score(shift, prevalence):
    rng = np.random.default_rng(0)
    source, labels = simulated_clinic(rng, 2000, 0.3, 2)
    target, truth = simulated_clinic(rng, 20000, prevalence, 1.2, shift)
    threshold, _ = choose_threshold(source, labels, target, len(target), [0], 0.95, 0.1)
    flagged = expit(target[:, 0]) >= threshold
    assert flagged[truth == 0].mean() >= 0.94 and flagged[truth == 1].mean() < 0.85


def test_specificity_is_given_back_only_on_evidence():
    rng = np.random.default_rng(0)
    (source, labels), target = (
        simulated_clinic(rng, 2000, 0.3, 2),
        simulated_clinic(rng, 500, 0.05, 2)[0],
    )

    def cut(lesions, overlap, shift=0):
        value, basis = choose_threshold(
            source, labels, target + np.array([shift, 0]), lesions, [0], 0.95, overlap
        )
        return logit(value), basis

    cuts = [cut(5, None), cut(500, 0.1), cut(500, 0.5), cut(500, 0.1, shift=9)]
    assert [basis for _, basis in cuts] == ["target", "target", "between", "source"]
    assert (np.diff([value for value, _ in cuts]) > 0.1).all()
    assert (source[labels == 0, 0] >= cuts[-1][0]).mean() == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_expected_auroc_is_auroc_for_certain_labels_and_sees_harm(seed):
    rng = np.random.default_rng(seed)
    logits, labels = simulated_clinic(rng, 300, 0.3, 1.5)
    tied = logits[:, 0].round()
    assert expected_auroc(tied, 1.0 - labels) == pytest.approx(roc_auc_score(1 - labels, tied))
    noisy, alone = logits + rng.normal(size=logits.shape), np.arange(300)
    assert expected_change(logits, 3 * logits - 1, alone, [0]) == pytest.approx(0)
    assert expected_change(logits, noisy, alone, [0]) < -0.02
    # Three noisy photographs of each lesion, brought together.
    thrice = logits.repeat(3, 0)
    assert expected_change(thrice + rng.normal(size=(900, 2)), thrice, alone.repeat(3), [0]) > 0


@pytest.mark.parametrize("seed", range(3))
def test_heads_are_ridge_regressions_that_never_see_their_fold(seed):
    generator = torch.Generator().manual_seed(seed)
    features, labels = torch.randn(2, 30, 7, generator=generator), torch.arange(30) % 3
    weights = torch.rand(2, 30, generator=generator)
    weights /= weights.sum()
    features -= (features * weights[..., None]).sum((0, 1))
    heads = RidgeHeads(features, weights, labels, [4, 3], [50, 200])
    rows, one_hot = features.flatten(0, 1), np.eye(3)[labels.repeat(2)]
    expected = [
        Ridge(alpha).fit(own, one_hot, weights.flatten().numpy()).predict(own)
        for alpha, own in zip([0.2, 0.6], rows.split([4, 3], 1), strict=True)
    ]
    np.testing.assert_allclose(heads.solve()(rows), np.mean(expected, 0), atol=1e-5)

    folds = torch.arange(30).split(10)
    before = heads.held_out_logits(features, folds)
    heads = RidgeHeads(features, weights, labels.index_fill(0, folds[0], 1), [4, 3], [50, 200])
    moved = heads.held_out_logits(features, folds) - before
    # Other labels in a fold move its own logits only through the common intercept.
    assert moved[:, folds[0]].std((0, 1)).max() < 0.3 * moved[:, folds[1]].std((0, 1)).max()


def test_an_adaptation_that_reorders_the_target_is_weakened_or_dropped(clinics):
    strong = {"neighbour_weight": 1e4, "shrinkage": 0.05}
    dropped = adapt(*clinics, "a", **with_recipe(**strong, steps=1)).metrics
    assert dropped["chosen"] == "not adapted" and "dropped" in dropped["reason"]
    assert dropped["target"]["auroc"] == dropped["candidates"]["not adapted"]["auroc"]
    weakened = adapt(*clinics, "b", **with_recipe(**strong, steps=30)).metrics
    assert weakened["chosen"] == "adapted" and 0 < weakened["neighbour_weight"] < 1e3
    assert weakened["target"]["auroc"] >= dropped["target"]["auroc"] - 0.02


def test_no_target_image_trains_the_unadapted_head(clinics):
    unadapted, halves = with_recipe(neighbour_weight=0), np.array_split(np.arange(61), 2)
    target = table_of(clinics[1])
    results = [adapt(clinics[0], target.iloc[h], f"out{h[0]}", **unadapted) for h in halves]
    heads = [torch.load(r.folder / "model.ckpt")["state_dict"] for r in results]
    assert torch.equal(*(head["predictor.network.head.weight"] for head in heads))
    usual = adapt(clinics[0], target.iloc[halves[0]], "usual", **TINY_ADAPT).metrics
    assert usual["candidates"]["not adapted"]["auroc"] == results[0].metrics["target"]["auroc"]


def test_every_cancer_is_flagged_and_scored_so(clinics, command):
    source, target = (table_of(table) for table in clinics)
    for table in (source, target):
        table.loc[table.index[table.label == "melanoma"][:12], "label"] = "bcc"
        table.loc[table.index[table.label == "nevus"][:12], "label"] = "bkl"
    result = adapt(source, target, "out", **TINY_ADAPT)
    table, metrics = result.predictions, result.metrics
    is_called = table.prediction.isin(["bcc", "melanoma"])
    cancer = sum(weight * table[f"p_{name}"] for name, weight in metrics["detected"].items())
    risk = cancer / (cancer + table.p_bkl + table.p_nevus)
    assert list(is_called) == list(risk >= metrics["threshold"])
    assert min(metrics["detected"].values()) < max(metrics["detected"].values()) == 1
    assert list(table.flagged) == list(is_called | (table.warning != ""))
    for name in ("bcc", "melanoma"):
        assert metrics["source"][f"sensitivity_{name}"] >= 0.95
        assert (
            metrics["target"][f"sensitivity_{name}"] == table.flagged[target.label == name].mean()
        )
    benign = target.label.isin(["bkl", "nevus"])
    assert metrics["target"]["specificity"] == (~table.flagged[benign]).mean() > 0
    assert "of bcc</small>" in Path("out/report.html").read_text()
    target.to_csv("target.csv", index=False)
    assert "bcc flagged" in command("classify", "out/model.ckpt", "target.csv", "--out=p.csv")[1]
    assert list(pd.read_csv("p.csv").prediction) == list(table.prediction)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ["bcc", "akiec", "scc", "ak", "melanoma metastasis"]),
        *((name, True) for name in ["squamous cell carcinoma, invasive", "bowen's disease"]),
        *((name, True) for name in ["non-melanoma skin cancer", "solar or actinic keratosis"]),
        *((name, False) for name in ["nevus", "bkl", "df", "vasc", "seborrheic keratosis"]),
        *((name, False) for name in ["non-melanoma", "not_malignant", "back_pack", "benign"]),
    ],
)
def test_cancers_are_known_by_name(name, expected):
    assert is_cancer(name) == expected


def test_a_picture_that_cannot_be_judged_is_flagged_counted_and_shown(clinics, command):
    write_odd_pictures("clinic")
    noise(0, (40, 40)).save("clinic/static.png")
    for path in table_of(clinics[0]).image[:20]:
        Image.open(path).rotate(40, fillcolor=(224, 178, 158)).save(f"clinic/{Path(path).name}")
    result = adapt(clinics[0], "clinic", "out", **TINY_ADAPT)
    table = result.predictions.set_index("image")
    expected = {"blank.png": "blank", "static.png": WARNINGS[4], "too dark.png": "too dark"}
    assert table.warning[table.warning != ""].to_dict() == expected
    assert table.flagged[list(expected)].all()
    assert result.metrics["warnings"] == dict.fromkeys(expected.values(), 1)
    page = (
        Path("out/report.html").read_text().partition("cannot judge</h2>")[2].partition("<h2>")[0]
    )
    assert all(name in page for name in expected)
    assert "cannot judge 3" in command("classify", "out/model.ckpt", "clinic", "--out=p.csv")[1]
    assert list(pd.read_csv("p.csv").warning.fillna("")) == list(table.warning)


@pytest.mark.parametrize("seed", range(3))
def test_poor_pictures_get_their_warning_and_cameras_repeat(seed):
    rng = np.random.default_rng(seed)
    image = photograph(rng, draw_lesion(rng, True, 256), second_camera=False)
    pictures = {
        "": image,
        "too dark": image.point(lambda level: level // 6),
        "too blurred": image.filter(ImageFilter.GaussianBlur(12)),
        "too bright": image.point(lambda level: min(255, 205 + level // 2)),
    }
    pixels = torch.from_numpy(np.stack(list(pictures.values()))).permute(0, 3, 1, 2)
    screen, features = Screen(1, 1), torch.zeros(4, 1)
    screen.min_sharpness.fill_(0.9 * sharpness(pixels[:1]).item())
    assert [WARNINGS[n] for n in warning_numbers(pixels, screen, features)] == list(pictures)
    retaken = [random_camera(np.asarray(image), np.random.default_rng(seed)) for _ in range(2)]
    assert np.array_equal(*retaken) and retaken[0].shape == (256, 256, 3)
    assert not np.array_equal(retaken[0], image)


def test_a_source_at_chance_and_a_target_nearly_all_flagged_are_said_first(clinics, command):
    source = table_of(clinics[0])
    source.assign(label=np.resize(["melanoma", "nevus"], 61)).to_csv("chance.csv", index=False)
    tiny = ["--backbone=test_resnet", "--pretrained=false", "--image_size=32"]
    printed = command("adapt", "chance.csv", clinics[1], "--out=out", *tiny)[1]
    top = Path("out/report.html").read_text().partition('class="tiles"')[0]
    for text in (printed, top):
        assert "barely beats chance" in text and "Nearly all" in text
    assert "The threshold" in printed


def test_a_class_is_limited_to_the_images_that_its_camera_does_not_give_away():
    own, blue = map(table_of, write_clinics(Path("clinics"), count=80, side=40, seed=3))
    # Every blue picture is a nevus, so the head could learn the camera.
    source = pd.concat([own, blue[blue.label == "nevus"]])
    result = adapt(source, blue[blue.label != "nevus"], "out", **with_recipe(max_per_class=45))
    read = result.metrics["domains"][0]
    assert (read["classes"]["nevus"], read["used"]) == (80, {"melanoma": 40, "nevus": 45})
    assert "melanoma 40, nevus 45" in Path("out/report.html").read_text()
    data = tiny_data(source, validation_share=0)
    kept = limit_classes(data.splits.train, data.splits.pixels, 45)
    assert (kept.index >= len(own)).sum() < 15, "a draw at random would keep 22 blue ones"


def test_five_melanomas_all_flagged_have_an_exact_interval(adapted, clinics):
    table = table_of(clinics[1]).assign(score=adapted.predictions.p_melanoma).sort_values("score")
    cases, others = table[table.label == "melanoma"][-10:], table[table.label == "nevus"][:5]
    chosen = pd.concat([cases.assign(lesion_id=list("aabbccddee")), others])
    scores = classify(adapted.folder / "model.ckpt", chosen).scores
    assert scores["sensitivity"] == scores["auroc"] == 1
    for name in ("sensitivity", "auroc"):
        assert scores["intervals"][name] == pytest.approx((0.025**0.2, 1))
