import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from dermadapt.evaluation import criteria, distances
from dermadapt.evaluation.calibration import fit_calibration
from dermadapt.evaluation.intervals import bootstrap
from dermadapt.evaluation.prevalence import matched_mix
from dermadapt.evaluation.scores import score
from dermadapt.evaluation.thresholds import threshold_for


def draw(rng, mix, count=4000):
    """Labels, and logits that are calibrated for equally common classes."""
    labels = rng.choice(len(mix), count, p=mix)
    return 1.5 * (1.5 * np.eye(len(mix))[labels] + rng.normal(size=(count, len(mix)))), labels


@pytest.mark.parametrize("seed", range(10))
def test_scores_equal_scikit_learns_with_ties_and_unlabelled_rows(seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(-3, 4, (60, 2)).astype(float), rng.integers(-1, 2, 60)
    found = score(logits, labels, ["melanoma", "nevus"], 0)
    logits, truth = logits[labels >= 0], labels[labels >= 0] == 0
    margin = logits[:, 0] - logits[:, 1]
    assert found == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(truth, margin),
            "auprc": metrics.average_precision_score(truth, margin),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, margin >= 0),
            "sensitivity": metrics.recall_score(truth, margin >= 0),
            "specificity": metrics.recall_score(~truth, margin < 0),
            "brier": metrics.brier_score_loss(truth, softmax(logits, axis=1)[:, 0]),
        }
    )


def test_saturated_logits_do_not_tie_and_one_class_is_undefined():
    logits = np.array([[300, 0], [200, 0]], np.float32)
    assert score(logits, np.array([0, 1]), "ab", 0)["auroc"] == 1
    alone = score(logits, np.array([0, 0]), "ab", 0)
    assert np.isnan([alone["auroc"], alone["specificity"]]).all() and alone["sensitivity"] == 1


def test_many_classes_are_scored_one_against_the_rest():
    logits, labels = draw(np.random.default_rng(0), [1 / 7] * 7, 300)
    expected = metrics.roc_auc_score(
        labels, softmax(logits, axis=1), multi_class="ovr", average=None
    )
    found = score(logits, labels, "abcdefg", 2)
    assert [found[f"auroc_{name}"] for name in "abcdefg"] == pytest.approx(expected)
    assert (found["auroc"], found["auroc_macro"]) == pytest.approx((expected[2], expected.mean()))


@pytest.mark.parametrize("mix", [[0.15, 0.85], [0.2, 0.2, 0.6]])
def test_calibration_undoes_scale_and_bias_and_the_mix_is_recovered(mix):
    rng = np.random.default_rng(0)
    logits, labels = draw(rng, mix)
    distorted = 0.05 * logits + np.arange(len(mix))
    scale, offset = fit_calibration(distorted, labels)
    gap = softmax(distorted @ scale + offset, axis=1) - softmax(logits, axis=1)
    assert np.abs(gap).mean() < 0.02
    assert matched_mix(logits, labels, draw(rng, mix[::-1])[0]) == pytest.approx(
        mix[::-1], abs=0.04
    )


def test_the_threshold_keeps_its_sensitivity_on_new_cases():
    rng = np.random.default_rng(0)
    reached = [1 - threshold_for(rng.random(59), 0.95) for _ in range(1000)]
    assert np.mean(reached) == pytest.approx(0.95, abs=0.004)


def test_intervals_resample_lesions_not_images():
    values = np.random.default_rng(0).normal(size=30)

    def interval(copies):
        repeated, lesions = values.repeat(copies), np.arange(30).repeat(copies)
        return bootstrap(lambda rows: {"mean": repeated[rows].mean()}, lesions)["mean"]

    assert interval(10) == pytest.approx(interval(1))
    assert np.ptp(interval(1)) == pytest.approx(2 * 1.96 * values.std() / 30**0.5, rel=0.1)


def test_criteria_prefer_what_they_should():
    rng = np.random.default_rng(0)
    logits, labels = draw(rng, [0.5, 0.5], 200)
    assert criteria.information(np.eye(2) * 50) == pytest.approx(np.log(2))
    assert criteria.information(logits + np.array([50, 0])) == pytest.approx(0, abs=1e-6)
    assert criteria.neighbourhood_density(np.zeros((11, 2))) == pytest.approx(np.log(10))
    candidates = np.stack([logits + rng.normal(0, noise, logits.shape) for noise in (2, 0.1, 2, 9)])
    closeness = criteria.agreement(candidates)
    assert (closeness.argmax(), closeness.argmin()) == (1, 3)
    # The model is right only on the source images that resemble the target.
    features = np.repeat([[0.0], [4.0]], 100, axis=0) + rng.normal(size=(200, 1))
    half_right = np.where(np.arange(200)[:, None] < 100, logits, -logits)
    weighted = criteria.weighted_likelihood(half_right, labels, features, features[:100])
    assert weighted > criteria.balanced_likelihood(half_right, labels) + 0.3


def test_distances():
    black, white = (
        distances.colour_histogram(np.full((4, 4, 3), v, np.uint8))[None] for v in (0, 255)
    )
    assert distances.colour_divergence(black, white) == pytest.approx(1)
    assert distances.colour_divergence(black, black) == 0
    rng, side = np.random.default_rng(0), np.repeat([0, 1], 200)
    # Each lesion has four equal images, which a split by image would recognise.
    features, lesions = rng.normal(size=(100, 300)).repeat(4, axis=0), np.arange(200) // 4
    for gap, expected in [(0, 0.5), (1, 1)]:
        scores = distances.domain_scores(features[:200], features[200:] + gap, lesions, lesions)
        auroc = metrics.roc_auc_score(side, np.concatenate(scores))
        assert distances.domain_auroc(*scores) == pytest.approx(auroc)
        assert auroc == pytest.approx(expected, abs=0.15)
