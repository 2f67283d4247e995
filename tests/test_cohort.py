"""Classes, splits and leaks."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared, noise, table_of, tiny_data, write_images
from PIL import Image

from dermadapt import InputError


def labelled(labels, folder="source", **columns):
    names = [f"{folder}/{number}.png" for number in range(len(labels))]
    write_images(".", names, seed=len(folder))
    return pd.DataFrame({"image": names, "label": labels, **columns})


def notes(data):
    return " ".join(note for domain in data.cohort.summary for note in domain["notes"])


@pytest.mark.parametrize(
    ("labels", "named", "positive"),
    [
        (["NV", "MEL"], None, "melanoma"),
        (["atypical", "Melanoma"], None, "melanoma"),
        (["benign", "malignant"], None, "malignant"),
        ([1.0, 0.0], None, "1"),
        (["bcc", "bkl"], "BCC", "bcc"),
        (["a", "b", "c"], None, None),
    ],
)
def test_the_positive_class(labels, named, positive):
    assert tiny_data(labelled(labels), positive=named).classes.positive == positive


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        (["bcc", "bkl"], {}, "--positive"),
        (["mel", "nv"], {"positive": "bcc"}, "not in the source"),
        (["mel", "MEL"], {}, "only one class"),
        (["mel", "nv"], {"classes": ["mel", "bcc"]}, "no class bcc"),
        (["", ""], {}, "no labels"),
    ],
)
def test_classes_that_cannot_work(labels, settings, cause):
    with pytest.raises(InputError, match=cause):
        _ = tiny_data(labelled(labels), **settings).classes


def test_other_classes_and_blanks_train_but_are_not_scored():
    source = labelled(["mel", "nv", "bcc"] * 3)
    target = labelled(["mel", "bcc", "scc", "", None, "nv"], "new")
    data = tiny_data(source, target, classes=["mel", "nv"])
    assert len(data.cohort.train) + len(data.cohort.validation) == 6
    assert len(data.cohort.unlabelled) == 6
    assert list(data.cohort.test.labels) == [0, -1, -1, -1, -1, 1]
    assert "3 images of other classes" in notes(data) and "bcc 1, scc 1" in notes(data)


def test_nested_folders_that_name_no_class_are_unlabelled(clinics):
    write_images("visits", ["2023/a.jpg", "2024/b.jpg"])
    data = tiny_data(clinics[0], "visits")
    assert list(data.cohort.test.labels) == [-1, -1] and not notes(data)


@pytest.mark.parametrize("seed", range(6))
def test_no_split_shares_a_lesion_or_a_picture(seed):
    rng = np.random.default_rng(seed)

    def domain(folder):
        lesions = rng.integers(25, size=50)
        table = labelled(np.where(lesions < 8, "mel", "nv"), folder, lesion_id=lesions)
        pictures = np.arange(50)
        for copy, original in rng.permutation(50)[:8].reshape(4, 2):
            shutil.copy(table.image[original], table.image[copy])
            pictures[copy] = original
        return table.assign(picture=pictures)

    def apart(table, first, second):
        return all(
            set(table[column][first.index]).isdisjoint(table[column][second.index])
            for column in ("lesion_id", "picture")
        )

    source, target = domain("source"), domain("new")
    held = {"source": [], "target": []}
    for fold in [None, 0, 1, 2]:
        cohort = tiny_data(source, target, seed=seed, fold=fold, folds=3).cohort
        assert apart(source, cohort.train, cohort.validation)
        assert set(cohort.validation.labels) == set(cohort.train.labels) == {0, 1}
        if fold is not None:
            assert apart(target, cohort.unlabelled, cohort.test)
            held["source"] += list(cohort.validation.index)
            held["target"] += list(cohort.test.index)
    assert sorted(held["source"]) == sorted(held["target"]) == list(range(50))


def test_a_picture_in_both_domains_is_predicted_but_not_scored():
    source, target = labelled(["mel", "nv"] * 5), labelled(["mel", "nv", "nv"], "new")
    # Large enough to be decoded at a smaller scale, unlike its lossless copy.
    noise(9, (400, 400)).save("source/large.jpg")
    Image.open("source/large.jpg").save(target.image[1])
    source.loc[0, "image"] = "source/large.jpg"
    for fold in range(5):
        cohort = tiny_data(source, target, fold=fold).cohort
        assert not (0 in cohort.validation.index and 1 in cohort.unlabelled.index)
    data = tiny_data(source, target)
    assert list(data.cohort.test.labels) == [0, -1, 1] and len(data.cohort.predict) == 3
    assert "1 image also in the source" in notes(data) and "new/1.png" in notes(data)


def test_lesion_ids_match_across_tables_only_where_they_can_mean_the_same(clinics):
    source, target = (table_of(path).assign(lesion_id=range(61)) for path in clinics)
    assert (tiny_data(source, target).cohort.test.labels >= 0).all()
    one_clinic = source.assign(lesion_id=np.arange(61) // 2)
    labels = tiny_data(one_clinic[:31], one_clinic[31:]).cohort.test.labels
    assert list(np.flatnonzero(labels < 0)) == [0]


def test_limits_on_source_and_target(clinics):
    cohort = tiny_data(*clinics, max_per_class=10, max_target=7).cohort
    assert list(np.bincount([*cohort.train.labels, *cohort.validation.labels])) == [10, 10]
    assert (len(cohort.unlabelled), len(cohort.predict)) == (7, 61)


@needs_shared
def test_real_duplicates_are_named_and_keep_their_rows():
    data = tiny_data(SHARED / "data/domains/BLP.csv")
    assert "8 pictures under several names" in notes(data)
    assert len(data.cohort.train) + len(data.cohort.validation) == 297
