"""Tables as people bring them."""

import csv
import io
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared, write_images
from openpyxl import Workbook

from dermadapt import DomainDataModule, InputError
from dermadapt.data import tables
from dermadapt.data.columns import Columns, interpret, open_table
from dermadapt.data.domain import read_domain
from dermadapt.files import write_table

METADATA = SHARED / "data/metadata"
SPELLINGS = {
    "melanoma": ["Melanoma", "MEL", "mel", "melanoma "],
    "nevus": ["Nevus", "NV", "naevus", " nevus", "Nevus."],
}


def read(text, name="table.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_domain(name, **options)


def cells(domain, *columns):
    return domain.rows[list(columns)].to_numpy().tolist()


@pytest.mark.parametrize("seed", range(60))
def test_a_table_survives_any_mix_of_spellings(seed):
    rng = np.random.default_rng(seed)

    def maybe():
        return rng.random() < 0.5

    names = ["a b.jpg", "x,y.png", "ü;1.jpg", "=1+1.jpg", "NA.jpg"]
    write_images("in", names)
    clean = [(f"in/{n}", str(rng.choice(list(SPELLINGS))), f"00{i}") for i, n in enumerate(names)]
    header = [rng.choice([h, h.upper(), f" {h} "]) for h in ("image", "label", "lesion_id")]
    slash = "\\" if maybe() else "/"
    rows = [header] + [[p.replace("/", slash), rng.choice(SPELLINGS[c]), i] for p, c, i in clean]
    order = rng.permutation(3)
    rows = [[str(row[column]) for column in order] + [""] * 2 * (seed % 2) for row in rows]
    for _ in range(rng.integers(3)):
        rows.insert(rng.integers(len(rows) + 1), [""] * rng.integers(4))
    if maybe():
        rows = [["Visits, 2024; exported"], ["File", "visits"], [], *rows]
    if seed % 5 == 0:
        book = Workbook()
        for row in rows:
            book.active.append(row)
        book.save("table.xlsx")
        domain = read_domain("table.xlsx")
    else:
        text = io.StringIO()
        style = {"delimiter": rng.choice(list(",;\t")), "quoting": int(maybe())}
        csv.writer(text, lineterminator=rng.choice(["\n", "\r\n", "\r"]), **style).writerows(rows)
        domain = read("\ufeff" * maybe() + text.getvalue())
    assert cells(domain, "path", "label", "lesion") == [
        [str(Path(path).absolute()), label, lesion] for path, label, lesion in clean
    ]


@pytest.mark.parametrize("as_frame", [False, True])
def test_ids_stay_text_and_find_their_files(as_frame):
    ids = ["007", "1e5", "NA", "1.50", "ISIC_1_downsampled", "ISIC_2"]
    write_images(
        "below/deep", [f"{name}.JPG" for name in [*ids[:4], "ISIC_1", "ISIC_2_downsampled", "7"]]
    )
    domain = (
        read_domain(pd.DataFrame({"image_id": ids}))
        if as_frame
        else read("\n".join(["image_id", *ids]))
    )
    assert list(domain.rows.image) == ids
    assert [Path(path).stem for path in domain.rows.path][:5] == [*ids[:4], "ISIC_1"]


def test_images_in_a_named_folder():
    write_images("elsewhere", ["a.jpg", "b.jpg"])
    Path("tables").mkdir()
    text = "image,label\na,mel\nC:\\Users\\me\\b.jpg,nv\n"
    with pytest.raises(InputError, match=r"2 images.*missing.*--images"):
        read(text, "tables/t.csv")
    assert [Path(p).name for p in read(text, "tables/t.csv", images="elsewhere").rows.path] == [
        "a.jpg",
        "b.jpg",
    ]


def test_a_name_is_never_matched_to_another_file_silently():
    write_images(".", ["p1/a.jpg", "p2/a.jpg"])
    with pytest.raises(InputError, match="could be any of"):
        read("image\na\n")
    with pytest.raises(InputError, match="missing"):
        read("image\np3/a.jpg\n")


def test_image_lists_without_a_header():
    write_images(".", ["a b.jpg", "c.jpg"])
    assert cells(read("a b.jpg 0\nc.jpg 1\n", "list.txt"), "image", "label") == [
        ["a b.jpg", "0"],
        ["c.jpg", "1"],
    ]
    assert cells(read("a b.jpg\nc.jpg"), "image", "label") == [["a b.jpg", ""], ["c.jpg", ""]]


def test_other_column_names_work_once_named():
    write_images(".", ["a.jpg", "b.jpg"])
    with pytest.raises(InputError, match=r"Foto, Befund.*--image_column"):
        read("Foto;Befund\na.jpg;mel\nb.jpg;nv\n")
    with pytest.raises(InputError, match=r"foto, befund.*--label_column"):
        _ = DomainDataModule("table.csv", image_column="Foto").classes
    data = DomainDataModule("table.csv", image_column="Foto", label_column="Befund")
    assert data.classes.names == ("melanoma", "nevus")
    with pytest.raises(InputError, match="No table has the column 'Nr'"):
        _ = DomainDataModule("table.csv", image_column="Foto", lesion_column="Nr").classes


def test_a_row_listed_twice_counts_once_and_two_labels_are_refused():
    write_images(".", ["a.jpg", "b.jpg"])
    assert len(read("image,label\na.jpg,mel\nb.jpg,nv\n./a.jpg,MEL\n")) == 2
    assert cells(read("image,label\na.jpg,mel\nb.jpg,nv\na.jpg,nv\n"), "label") == [[""], ["nevus"]]
    with pytest.raises(InputError, match=r"different labels: a\.jpg"):
        _ = DomainDataModule("table.csv").classes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("image,label\n", "empty"),
        ("image,label\nü.jpg,mel\n".encode("cp1252"), "not UTF-8"),
        ("image,label\na.jpg,mel\n".encode("utf-16"), "not UTF-8"),
        ('image,label\n"a.jpg,mel\nb.jpg,nv\n', "stray quote"),
        ("image,label\na.jpg,Melanoma, NOS\n", "Row 2 .* 3 cells"),
        ("image,label,Label\na.jpg,mel,nv\n", "two columns named label"),
        ("image,MEL,NV\na.jpg,1,1\n", "at most one"),
    ],
)
def test_what_is_ambiguous_names_its_cause(text, cause):
    write_images(".", ["a.jpg"])
    with pytest.raises(InputError, match=cause):
        read(text)


def test_too_many_rows_are_refused_before_they_are_parsed():
    with pytest.raises(InputError, match="more than 2,000,000 rows"):
        read("image\n" + "a\n" * (tables.MAX_ROWS + 1))


def test_text_that_looks_like_a_formula_stays_text_and_reads_back():
    names = ["=1+1.jpg", "-2.jpg", "@a.jpg", "'=b.jpg"]
    write_images(".", names)
    write_table("out.csv", pd.DataFrame({"image": names, "p": -0.5}))
    assert all(line.startswith("'") for line in Path("out.csv").read_text().splitlines()[1:])
    assert list(read_domain("out.csv").rows.image) == names


def test_an_archive_download_is_read_from_its_folder():
    write_images("download", ["ISIC_1.jpg", "ISIC_2.jpg", "ISIC_3.jpg", "extra.jpg"])
    group = "Malignant,Malignant melanocytic proliferations (Melanoma)"
    Path("download/metadata.csv").write_text(
        "isic_id,diagnosis,diagnosis_1,diagnosis_2,diagnosis_3\n"
        f"ISIC_1,nevus,{group},Melanoma in situ\nISIC_2,,{group},Melanoma metastasis\n"
        "ISIC_3,,Benign,Benign melanocytic proliferations,Nevus\n"
    )
    domain = read_domain("download")
    assert list(domain.rows.label) == ["melanoma", "melanoma metastasis", "nevus"]
    assert "extra.jpg" in domain.notes[0]


def archive(row):
    if "(Melanoma)" in row["diagnosis_2"] and row["diagnosis_3"] != "Melanoma metastasis":
        return "melanoma"
    return row["diagnosis_3"].lower()


@needs_shared
@pytest.mark.parametrize(
    ("name", "label_of", "counts"),
    [
        (
            "HAM10000_metadata.csv",
            lambda r: {"mel": "melanoma", "nv": "nevus"}.get(r["dx"]),
            (1113, 6705),
        ),
        (
            "HAM10000_metadata",
            lambda r: {"mel": "melanoma", "nv": "nevus"}.get(r["dx"]),
            (1113, 6705),
        ),
        (
            "ISIC_2019_Training_GroundTruth.csv",
            lambda r: "melanoma" if float(r["MEL"]) else "nevus" if float(r["NV"]) else None,
            (4522, 12875),
        ),
        ("ISIC_2020_Training_GroundTruth_v2.csv", lambda r: r["target"], (584, 32542)),
        ("isic_export_2024.csv", archive, (20, 69)),
        ("isic_export_2025_bcn20000.csv", archive, (4003, 5647)),
        ("isic_export_site_hierarchy.csv", archive, (144, 522)),
        ("paper_domains.csv", lambda r: r["label"], (4174, 10870)),
    ],
)
def test_published_tables_give_their_class_counts(name, label_of, counts):
    ours = Counter(interpret(open_table(METADATA / name, Columns()), Columns()).label)
    with (METADATA / name).open(encoding="utf-8") as file:
        independent = Counter(map(label_of, csv.DictReader(file)))
    pair = ("1", "0") if "2020" in name else ("melanoma", "nevus")
    assert tuple(ours[c] for c in pair) == tuple(independent[c] for c in pair) == counts


def test_every_reader_gives_patients():
    write_images("in", ["a.jpg", "b.jpg"])
    assert cells(read("image,patient_id\nin/a.jpg,P1\nin/b.jpg,NA\n"), "patient") == [["P1"], [""]]
    assert cells(read_domain("in"), "patient") == [[""], [""]]
    assert cells(read_domain([{"image": "in/a.jpg", "patient_id": 7}]), "patient") == [["7"]]
