"""Classes, splits and leaks."""

import hashlib
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import (
    SHARED,
    TINY_ADAPT,
    fitted,
    needs_shared,
    noise,
    quiet_trainer,
    table_of,
    tiny_data,
    tiny_model,
    write_images,
)
from PIL import Image

from dermadapt import DomainAdapter, InputError, Strategy, adapt, classify
from dermadapt.data.spec import InputSpec
from dermadapt.data.splits import describe
from dermadapt.reading.labels import Classes


def labelled(labels, folder="source", **columns):
    names = [f"{folder}/{number}.png" for number in range(len(labels))]
    write_images(".", names, seed=len(folder))
    return pd.DataFrame({"image": names, "label": labels, **columns})


def notes(data):
    return " ".join(note for domain in data.splits.summary for note in domain["notes"])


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
    assert len(data.splits.train) + len(data.splits.validation) == 6
    assert len(data.splits.unlabelled) == 6
    assert list(data.splits.test.labels) == [0, -1, -1, -1, -1, 1]
    assert "3 images of other classes" in notes(data) and "bcc 1, scc 1" in notes(data)


def test_nested_folders_that_name_no_class_are_unlabelled(clinics):
    write_images("visits", ["2023/a.jpg", "2024/b.jpg"])
    data = tiny_data(clinics[0], "visits")
    assert list(data.splits.test.labels) == [-1, -1] and not notes(data)


@pytest.mark.parametrize("seed", range(6))
def test_no_split_shares_a_patient_a_lesion_or_a_picture(seed):
    rng = np.random.default_rng(seed)

    def domain(folder):
        lesions = rng.integers(25, size=50)
        table = labelled(np.where(lesions < 8, "mel", "nv"), folder, lesion_id=lesions)
        table["patient_id"] = lesions // 2
        pictures = np.arange(50)
        for copy, original in rng.permutation(50)[:8].reshape(4, 2):
            shutil.copy(table.image[original], table.image[copy])
            pictures[copy], table.loc[copy, "label"] = original, table.label[original]
        return table.assign(picture=pictures)

    def apart(table, first, second):
        return all(
            set(table[column][first.index]).isdisjoint(table[column][second.index])
            for column in ("patient_id", "lesion_id", "picture")
        )

    source, target = domain("source"), domain("new")
    held = {"source": [], "target": []}
    for fold in [None, 0, 1, 2]:
        splits = tiny_data(source, target, seed=seed, fold=fold, folds=3).splits
        assert apart(source, splits.train, splits.validation)
        assert set(splits.validation.labels) == set(splits.train.labels) == {0, 1}
        if fold is not None:
            assert apart(target, splits.unlabelled, splits.test)
            held["source"] += list(splits.validation.index)
            held["target"] += list(splits.test.index)
    assert sorted(held["source"]) == sorted(held["target"]) == list(range(50))


def test_a_picture_in_both_domains_is_predicted_but_not_scored():
    source, target = labelled(["mel", "nv"] * 5), labelled(["mel", "nv", "nv"], "new")
    # Large enough to be decoded at a smaller scale, unlike its lossless copy.
    noise(9, (400, 400)).save("source/large.jpg")
    Image.open("source/large.jpg").save(target.image[1])
    source.loc[0, "image"] = "source/large.jpg"
    for fold in range(5):
        splits = tiny_data(source, target, fold=fold).splits
        assert not (0 in splits.validation.index and 1 in splits.unlabelled.index)
    data = tiny_data(source, target)
    assert list(data.splits.test.labels) == [0, -1, 1] and len(data.splits.predict) == 3
    assert "1 image also in the source" in notes(data) and "new/1.png" in notes(data)


def test_lesion_ids_match_across_tables_only_where_they_can_mean_the_same(clinics):
    source, target = (table_of(path).assign(lesion_id=range(61)) for path in clinics)
    assert (tiny_data(source, target).splits.test.labels >= 0).all()
    one_clinic = source.assign(lesion_id=np.arange(61) // 2)
    labels = tiny_data(one_clinic[:31], one_clinic[31:]).splits.test.labels
    assert list(np.flatnonzero(labels < 0)) == [0]


def test_limits_on_source_and_target(clinics):
    splits = tiny_data(*clinics, max_per_class=10, max_target=7).splits
    assert list(np.bincount([*splits.train.labels, *splits.validation.labels])) == [10, 10]
    assert (len(splits.unlabelled), len(splits.predict)) == (7, 61)
    source, target = splits.summary
    assert source["classes"] == {"melanoma": 31, "nevus": 30}
    assert source["used"] == {"melanoma": 10, "nevus": 10}
    assert (target["images"], target["images_used"], sum(target["used"].values())) == (61, 7, 7)
    said = " ".join(describe(splits.summary))
    assert "20 of 61 images used" in said and "7 of 61 images used" in said


def test_lesions_are_counted_apart_from_patients_and_may_restart_for_each():
    patients, lesions = np.divmod(np.arange(24) // 2, 3)
    source = labelled(["mel", "mel", "nv", "nv"] * 6, patient_id=patients, lesion_id=lesions)
    splits = tiny_data(source, validation_share=0).splits
    assert splits.summary[0]["lesions"] == len(set(splits.train.lesions)) == 12
    assert len(set(splits.train.groups)) == 4


def test_a_missing_id_joins_nothing():
    ids = {"patient_id": [None] * 6 + ["p", None], "lesion_id": [None] * 6 + ["a", "a"]}
    splits = tiny_data(labelled(["mel", "nv"] * 4, **ids), validation_share=0).splits
    assert splits.summary[0]["lesions"] == len(set(splits.train.groups)) == 7


def test_a_split_by_patient_that_empties_a_class_is_refused():
    source = labelled(["mel", "bcc", "bcc", "bcc", "mel", "nv", "nv"], patient_id=list("aaaabbb"))
    with pytest.raises(InputError, match=r"No image of \w+ is left.*other patients"):
        _ = tiny_data(source).splits


@pytest.mark.parametrize(
    ("ids", "folder", "labels"),
    [
        ({"patient_id": ["a", "b"], "lesion_id": ["9", "0"]}, "source", [-1, 1]),
        ({"lesion_id": ["0", "9"]}, "source", [-1, 1]),
        ({"patient_id": ["a", "b"], "lesion_id": ["9", "0"]}, "elsewhere", [0, 1]),
        ({"patient_id": ["IP_0000004", "84210937"]}, "elsewhere", [-1, -1]),
    ],
)
def test_patients_match_across_tables_where_their_ids_can_mean_the_same(ids, folder, labels):
    patients = ["a", "c", "IP_0000004", "84210937"]
    source = labelled(["mel", "nv"] * 2, patient_id=patients, lesion_id=0)
    write_images(".", names := [f"{folder}/x.png", f"{folder}/y.png"])
    target = pd.DataFrame({"image": names, "label": ["mel", "nv"], **ids})
    assert list(tiny_data(source, target).splits.test.labels) == labels


def test_roboflow_copies_are_known_by_name():
    def exported(folder, stems):
        names = [f"{folder}/{stem}.rf.{n:032x}.jpg" for n, stem in enumerate(stems)]
        write_images(".", names, seed=len(folder))
        return names

    names = exported("train", ["a_jpg", "a_jpg", "b_png", "ISIC_0000001_jpg", "d_jpg"])
    write_images(".", plain := ["train/b.png", "new/ISIC_0000001.jpg", "new/d.jpg"], seed=77)
    labels = ["mel", "mel", "nv", "nv", "mel", "nv"]
    source = pd.DataFrame({"image": [*names, plain[0]], "label": labels})
    target = pd.DataFrame({"image": [*exported("new", ["a_jpg", "e_jpg"]), *plain[1:]]})
    splits = tiny_data(source, target.assign(label="nv")).splits
    assert splits.summary[0]["lesions"] == 4
    assert list(splits.test.labels) == [-1, 1, -1, 1]


def test_a_picture_under_two_labels_neither_trains_nor_is_scored():
    source, target = labelled(["mel", "nv"] * 3), labelled(["mel", "nv", "nv"], "new")
    shutil.copy(source.image[0], source.image[1])
    Image.open(target.image[0]).transpose(Image.Transpose.ROTATE_90).save(target.image[1])
    data = tiny_data(source, target, validation_share=0)
    assert sorted(data.splits.train.index) == [2, 3, 4, 5]
    assert list(data.splits.test.labels) == [-1, -1, 1]
    assert "labels that disagree, left out of training: (source/0.png, source/1" in notes(data)
    with pytest.raises(InputError, match="Keep each picture under one label"):
        _ = tiny_data(source[[True, True, False, True, False, True]]).splits


def test_a_strategy_sees_the_same_target_however_its_folders_are_arranged(clinics):
    class Spy(Strategy):
        def start_epoch(self, survey):
            seen.append(survey.target().index.tolist())

        def loss(self, source, target):
            seen.append((target.index.tolist(), target.images.sum((1, 2, 3)).tolist()))
            return target.features.square().mean()

    seen, runs = [], []
    for name, folder_of in enumerate([lambda n: n % 2, lambda n: n < 3, lambda n: 2]):
        folders = [["melanoma", "nevus", "."][folder_of(n)] for n in range(10)]
        write_images(f"t{name}", [f"{folder}/{n}.png" for n, folder in enumerate(folders)])
        fitted(tiny_model(Spy()), tiny_data(clinics[0], f"t{name}"), max_epochs=1)
        runs.append(seen.copy())
        seen.clear()
    assert runs[0] == runs[1] == runs[2] and sorted(runs[0][0]) == list(range(10))


def test_a_stored_model_leaves_out_of_scores_what_adapt_does(clinics):
    source = labelled(["mel", "nv"] * 6, patient_id=[f"Anna {n}" for n in range(12)])
    source["lesion_id"] = [f"HAM_{n:07}" for n in range(12)]
    noise(9, (400, 400)).save("source/large.jpg")
    source.loc[0, "image"] = "source/large.jpg"
    write_images(".", names := [f"source/new{n}.png" for n in range(10)])
    target = pd.DataFrame({"image": names, "label": ["mel", "nv"] * 5})
    target["patient_id"] = ["", "", "Anna 5", "", "", "Ben", "", "", "Ben", ""]
    target["lesion_id"] = ["", "", "", "HAM_0000007", *[""] * 6]
    Image.open("source/large.jpg").save(names[0])
    Image.open(source.image[1]).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(names[1])
    shutil.copy(source.image[3], names[5])

    result = adapt(source, target, "out", **TINY_ADAPT)
    assert result.metrics["domains"][1]["classes"] == {"melanoma": 2, "nevus": 2}
    shutil.move("source/large.jpg", "gone.jpg")
    scores = classify("out/model.ckpt", target).scores
    assert scores["images"] == result.metrics["target"]["images"] == 4
    model, data = DomainAdapter.load_from_checkpoint("out/model.ckpt"), tiny_data(None, target)
    quiet_trainer().test(model, data, verbose=False)
    assert list(np.flatnonzero(data.splits_for(model.input_spec).test.labels >= 0)) == [4, 6, 7, 9]
    assert all(re.fullmatch("(rings1:)?[0-9a-f]+", mark) for mark in model.predictor.trained_on)


def test_digests_that_older_models_stored_still_match():
    target = labelled(["mel", "nv"], "new")
    picture = Image.open(target.image[0])
    digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()
    data = tiny_data(None, target)
    spec = InputSpec(
        classes=Classes(("melanoma", "nevus"), None), trained_on=frozenset([digest[:16]])
    )
    assert list(data.splits_for(spec).test.labels) == [-1, 1]


@needs_shared
def test_real_duplicates_are_named_and_keep_their_rows():
    data = tiny_data(SHARED / "data/domains/BLP.csv")
    assert "8 pictures under several names" in notes(data)
    assert len(data.splits.train) + len(data.splits.validation) == 297
