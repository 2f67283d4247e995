"""Which files of a folder are photographs, and which picture each row of a table gets."""

from pathlib import Path

import numpy as np
import pytest
from helpers import noise, tiny_data, write_images
from PIL import Image

from dermadapt import InputError
from dermadapt.reading.domain import read_domain

NAMES = [f"IMG_{number}.jpg" for number in range(4)]


@pytest.mark.parametrize(
    "layout",
    [
        ["train/mel/a.png", "train/nv/b.png", "valid/mel/c.png", "Test Set/nv/d.png"],
        ["Skin ISIC/Train/mel/a.png", "Skin ISIC/Train/nv/b.png", "Skin ISIC/Test/nv/c.png"],
        ["melanoma_data/train/mel/a.png", "melanoma_data/test/nv/b.png"],
        ["vienna/mel/a.png", "vienna/nv/b.png", "graz/nv/2024/c.png"],
        ["mel/train/a.png", "nv/fold1/b.png"],
        ["patient_1/mel/a.png", "patient_2/nv/b.png"],
        ["mel/a.png", "mel/visit/b.png"],
        ["train_sep/mel/a.png", "train_sep/nv/b.png", "valid/mel/c.png"],
        ["mel/a.png", "nv/b.png", "clinic_b/mel/c.png", "extra/scans/nv/d.png"],
        ["train_mel/a.png", "train_nv/b.png", "mel_test/c.png"],
    ],
)
def test_folders_that_are_not_classes_are_passed_over(layout):
    write_images("f", layout)
    rows = read_domain("f").rows
    right = {name: "nevus" if "nv/" in name else "melanoma" for name in layout}
    assert dict(zip(rows.image, rows.label, strict=True)) == right


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("patient1", "Patient 2", "pat_3"),
        ("Task3_Training_Input", "Task3_Validation_Input", "Task3_Test_Input"),
        ("imgs_part_1", "imgs_part_2", "imgs_part_3"),
        ("2021", "2022-03-04", "4.3.2023"),
    ],
)
def test_a_source_of_splits_or_patients_alone_has_no_labels(folders):
    write_images("f", [f"{folder}/a.png" for folder in folders])
    with pytest.raises(InputError, match=r"no labels.*train, test"):
        _ = tiny_data("f").classes
    Path("f", folders[0], "_classes.csv").touch()
    with pytest.raises(InputError, match=r"_classes\.csv has them"):
        _ = tiny_data("f").classes


def test_a_class_keeps_the_diagnoses_below_it():
    write_images("f", ["melanoma/a.png", "other/nevus/b.png", "patch test/c.png"])
    write_images("f", ["$RECYCLE.BIN/d.png", "unsorted/e.png"], seed=1)
    assert list(read_domain("f").rows.label) == ["melanoma", "other", "patch test", ""]


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [("P01", "P01", "P02"), ("Patient 1", "patient_01", "patient_10")],
)
def test_a_patients_folders_are_one_patient_in_every_class(first, same, other):
    write_images("f", [f"mel/{first}/a.png", f"nv/{same}/b.png", f"nv/{other}/c.png"])
    patients = read_domain("f").rows.set_index("image").patient
    assert patients[f"mel/{first}/a.png"] == patients[f"nv/{same}/b.png"] != ""
    assert patients.nunique() == 2


@pytest.mark.parametrize(
    ("count", "patients"), [(2, {""}), (5, {"100", "101", "102", "103", "104"})]
)
def test_many_numbered_folders_below_the_classes_are_patients(count, patients):
    write_images("f", [f"{name}/{100 + n}/a.png" for name in ("mel", "nv") for n in range(count)])
    assert set(read_domain("f").rows.patient) == patients


def test_a_clinical_photograph_is_told_by_its_name_beside_dermoscopic_ones():
    write_images("f", ["1_clinical.png", "1_dermoscopic.png", "2.png"])
    assert list(read_domain("f").rows.image) == ["1_dermoscopic.png", "2.png"]


def test_folders_named_for_patients_and_lesions_give_ids():
    write_images("f", ["mel/patient1/lesion1/a.png", "nv/patient1/lesion1/b.png", "nv/c.png"])
    rows = read_domain("f").rows.sort_values("patient")
    assert list(rows.patient) == ["", "patient1", "patient1"] and rows.lesion.nunique() == 3


@pytest.mark.parametrize(
    ("folders", "label_map", "labels"),
    [
        ("123", None, [-1, -1, -1]),
        ("0123", None, [-1, -1, -1, -1]),
        ("123", {1: "melanoma", 0: "nevus"}, [-1, -1, -1]),
        ("01", None, [0, 1]),
        ("012", {2: None}, [0, 1, -1]),
    ],
)
def test_numbered_folders_of_a_target_are_labels_only_if_all_are(folders, label_map, labels):
    write_images("source", ["0/a.png", "0/b.png", "1/c.png", "1/d.png"], seed=1)
    write_images("target", [f"{folder}/a.png" for folder in folders])
    assert list(tiny_data("source", "target", label_map=label_map).splits.test.labels) == labels


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["JK", "LM", "MM"], [-1, -1, -1]),
        (["MM", "NV", "SK"], [0, 1, -1]),
        (["melanoma study/patient 1", "melanoma study/patient 2"], [-1, -1]),
        (["Smith/mole 1", "Smith/mole 2"], [-1, -1]),
        (["Melanoma in situ"], [0]),
    ],
)
def test_a_targets_folders_are_labels_only_where_they_are_diagnoses(folders, labels, clinics):
    write_images("target", [f"{folder}/a.png" for folder in folders])
    assert list(tiny_data(clinics[0], "target").splits.test.labels) == labels


def test_whatever_opens_is_read_and_the_rest_is_counted():
    write_images("f", ["a.gif", "b.jfif", "c.ppm"])
    for name in ("no_suffix", "d.jpg_large", "raw.nef"):
        noise(0).save(f"f/{name}", "TIFF")
    for name in ("notes.docx", "odd.xyz", "Thumbs.db", "LICENSE.txt"):
        Path("f", name).write_text("x")
    domain = read_domain("f")
    assert list(domain.rows.image) == ["a.gif", "b.jfif", "c.ppm", "d.jpg_large", "no_suffix"]
    assert domain.notes == ("3 files in other formats left out: notes.docx, odd.xyz, raw.nef.",)


def write_mask(path, mode):
    mask = np.zeros((64, 64), np.uint8)
    mask[16:48, 8:40] = 255
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).convert(mode).save(path)


def test_masks_are_left_out_and_photographs_with_like_names_are_not():
    photographs = ["arm_lesion.jpg", "face_mask.png", "images/1.png", "roi/2.png"]
    write_images("f", [*photographs, "images/1_mask.png", "x_superpixels.png"])
    noise(0).convert("L").save("f/grey.png")
    masks = {"1_lesion.bmp": "1", "masks/1.png": "RGB", "gt/2.jpg": "L", "other/3.png": "L"}
    for name, mode in masks.items():
        write_mask(f"f/{name}", mode)
    domain = read_domain("f")
    assert set(domain.rows.image) == {*photographs, "grey.png"}
    assert domain.notes[0].startswith("6 masks left out")


def test_clinical_folders_beside_dermoscopic_ones_are_left_out():
    write_images("f", ["Dermoscopy/mel/a.png", "Dermoscopy/nv/b.png", "Clinical images/mel/a.png"])
    domain = read_domain("f")
    assert list(domain.rows.label) == ["melanoma", "nevus"]
    assert "1 image left out as not dermoscopic" in domain.notes[0]


def table(path, names=NAMES):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{name},{['mel', 'nv'][number % 2]}" for number, name in enumerate(names)]
    Path(path).write_text("\n".join(["image,label", *rows]))
    return path


def folders_of(*tables, images):
    data = tiny_data(list(tables[:-1]), tables[-1], images=images)
    return [
        {Path(path).parent.relative_to(Path.cwd()).as_posix() for path in domain.rows.path}
        for domain in (*data.sources, data.target)
    ]


def test_an_id_never_finds_a_mask():
    write_images("images", ["1.jpg"])
    write_mask("masks/1.png", "L")
    write_mask("masks/2.png", "L")
    assert read_domain(table("t.csv", ["1"])).rows.path[0] == str(Path("images/1.jpg").absolute())
    with pytest.raises(InputError, match=r"2 \(missing\)"):
        read_domain(table("t.csv", ["1", "2"]))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("tables", "folders"),
    [
        (["a.csv", "b.csv"], ["a", "b"]),
        (["a/labels.csv", "b/labels.csv"], ["a", "b"]),
        (["a/labels.csv", "b/labels.csv"], ["a/images", "b/images"]),
    ],
)
def test_two_clinics_with_the_same_names_keep_their_own_pictures(tables, folders, order):
    for seed, folder in enumerate(folders):
        write_images(folder, NAMES, seed)
    found = folders_of(*map(table, tables), images=folders[::order])
    assert found == [{folder} for folder in folders]


@pytest.mark.parametrize("seed", range(30))
def test_a_row_gets_its_own_picture_or_the_run_stops(seed):
    rng = np.random.default_rng(seed)
    folders, tables, lacks_one = ["first", "second"], [], rng.random() < 0.3
    for number, folder in enumerate(folders):
        names = [f"{n}.png" for n in range(rng.integers(4), rng.integers(8, 14))]
        write_images(folder, names, number)
        cells = names if rng.random() < 0.5 else [name[:-4] for name in names]
        tables.append(table(f"{rng.choice(['.', 'tables', folder])}/{number}.csv", cells))
    if lacks_one:
        Path("second/5.png").unlink()
    named = list(rng.permutation(folders)[: rng.integers(1, 3)])
    try:
        found = folders_of(*tables, images=named)
    except InputError as error:
        assert (
            "could be any of" in str(error) or "missing" in str(error) or "not used" in str(error)
        )
    else:
        assert found == [{"first"}, {"second"}] and not lacks_one


def test_folders_that_nothing_tells_apart_are_refused_with_a_remedy_that_works():
    write_images("a", NAMES, 1)
    write_images("b", NAMES, 2)
    with pytest.raises(InputError, match=r"could be any of.*folder of its own images"):
        folders_of(table("one.csv"), table("two.csv"), images=["a", "b"])
    assert folders_of(table("a/one.csv"), table("b/two.csv"), images=["a", "b"]) == [{"a"}, {"b"}]


@pytest.mark.parametrize("ids", [NAMES, [name[:-4] for name in NAMES]])
def test_the_sources_folder_does_not_capture_the_target(ids):
    write_images("archive", NAMES, 1)
    write_images("clinic/photos", NAMES, 2)
    tables = table("tables/s.csv", ids), table("clinic/t.csv", ids)
    assert folders_of(*tables, images="archive") == [{"archive"}, {"clinic/photos"}]
    Path("clinic/photos", NAMES[0]).unlink()
    with pytest.raises(InputError, match="missing"):
        folders_of(*tables, images="archive")


def test_a_named_folder_wins_over_files_beside_the_table():
    write_images("archive", NAMES, 1)
    write_images("tables", NAMES, 2)
    write_images("clinic", ["a.jpg"])
    assert folders_of(table("tables/s.csv"), "clinic", images="archive")[0] == {"archive"}


def test_one_table_may_draw_on_several_folders():
    write_images("part_1", NAMES[:2], 1)
    write_images("part_2", NAMES[2:], 2)
    moved = table("tables/t.csv", [f"C:\\old\\{name}" for name in NAMES])
    assert len(read_domain(moved, ["part_1", "part_2"])) == 4


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        (["patientA/1.jpg", "patientB/3.jpg"], ["patientA/1.jpg", "patientC/3.jpg"]),
        (["patientA/1.jpg", "patientB/3.jpg"], ["patientA/1.jpg", "3.jpg"]),
        (["D:/x/patientA/1.jpg", "D:/x/patientB/3.jpg"], ["patientA/1.jpg", "3.jpg"]),
        (["patientB/3.jpg"], ["patientC/3.jpg"]),
        (["patientB/3.jpg", "patientC/3.jpg"], ["3.jpg"]),
    ],
)
def test_a_missing_picture_is_never_another_patients(listed, files):
    write_images("photos", files)
    with pytest.raises(InputError, match=r"patientB/3\.jpg \(missing\)"):
        read_domain(table("tables/t.csv", listed), "photos")
