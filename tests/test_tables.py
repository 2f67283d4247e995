"""Tables as people bring them."""

import csv
import io
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared, write_images
from openpyxl import Workbook

from dermadapt import DomainDataModule, InputError
from dermadapt.files import write_table
from dermadapt.reading import tables
from dermadapt.reading.columns import Columns, interpret, open_table
from dermadapt.reading.domain import read_domain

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
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        domain = read(text.getvalue().encode(encoding))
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
    assert "1 image not in its table left out: extra.jpg" in domain.notes[0]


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
    ours = Counter(interpret(open_table(METADATA / name, Columns()), Columns())[0].label)
    with (METADATA / name).open(encoding="utf-8") as file:
        independent = Counter(map(label_of, csv.DictReader(file)))
    pair = ("1", "0") if "2020" in name else ("melanoma", "nevus")
    assert tuple(ours[c] for c in pair) == tuple(independent[c] for c in pair) == counts


def test_every_reader_gives_patients():
    write_images("in", ["a.jpg", "b.jpg"])
    assert cells(read("image,patient_id\nin/a.jpg,P1\nin/b.jpg,NA\n"), "patient") == [["P1"], [""]]
    assert cells(read_domain("in"), "patient") == [[""], [""]]
    assert cells(read_domain([{"image": "in/a.jpg", "patient_id": 7}]), "patient") == [["7"]]


@pytest.mark.parametrize(
    ("encoding", "name", "label"),
    [
        ("cp1252", "Müller_1.jpg", "Nävus"),
        ("cp1251", "родинка.jpg", "невус"),
        ("utf-16", "Łódź.jpg", "nævus"),
    ],
)
def test_excels_plain_csv_and_unicode_text(encoding, name, label):
    write_images(".", [name])
    domain = read(f"image\tlabel\r\n{name}\t{label}\r\n".encode(encoding))
    assert cells(domain, "image", "label") == [[name, "nevus"]]


@pytest.mark.parametrize("header", ["LesionID,PatientID", "Lesion No.,Patient #", "lesion,MRN"])
def test_an_id_survives_its_spelling_and_a_missing_one_is_empty(header):
    ids = ["12", "12.0", '"12,00"', "ab 1", "AB  1", "007", "1.10", "0", "N/A", "None", "-1", ""]
    write_images(".", [f"{n}.png" for n in range(len(ids))])
    domain = read("\n".join([f"image,{header}", *(f"{n}.0,{i},{i}" for n, i in enumerate(ids))]))
    right = ["12", "12", "12", "ab 1", "ab 1", "007", "1.10", "0", "", "", "", ""]
    assert list(domain.rows.lesion) == list(domain.rows.patient) == right


def workbook(rows, merged=()):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save("table.xlsx")
    return "table.xlsx"


def test_a_merged_cell_counts_for_each_of_its_rows():
    write_images(".", ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    rows = [["Visits"], ["patient", "lesion", "image", "label"], ["P1", 1, "a.jpg", "mel"]]
    rows += [[None, None, "b.jpg"], [None, 2, "c.jpg", "nv"], [None, None, "d.jpg"]]
    domain = read_domain(workbook(rows, ["A1:D1", "A3:A5", "B3:B4", "D3:D4"]))
    assert cells(domain, "patient", "lesion", "label") == [
        *[["P1", "1", "melanoma"]] * 2,
        ["P1", "2", "nevus"],
        ["", "", ""],
    ]


@pytest.mark.parametrize("merged", [[], ["A2:A3"]])
@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_workbook_is_read_or_called_damaged(seed, merged):
    write_images(".", ["a.jpg"])
    with zipfile.ZipFile(workbook([["image", "n"], ["a.jpg", 1]], merged)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    rng, refused = np.random.default_rng(seed), 0
    for name, data in parts.items():
        for damaged in (data[: rng.integers(len(data))], data.replace(b'"1"', b'"x"'), None):
            with zipfile.ZipFile("table.xlsx", "w") as archive:
                for part, content in {**parts, name: damaged}.items():
                    if content is not None:
                        archive.writestr(part, content)
            try:
                assert list(read_domain("table.xlsx").rows.image) == ["a.jpg"]
            except InputError as error:
                refused += "damaged" in str(error)
    assert refused >= 6


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("MEL,NV,SCCKA,Scar\n1,0,0,0\n0,0,1,0\n0,0,0,1", ["melanoma", "sccka", "scar"]),
        ("MEL,NV,Scar,biopsied\n1,0,0,1\n0,1,0,0\n0,0,1,1", ["melanoma", "nevus", "scar"]),
        ("MEL,NV,UNK,age\n1.00E+00,0,0,50\n0,0,1,60\n0,0,0,7", ["melanoma", "", ""]),
        ("Common Nevus,Atypical Nevus,Melanoma\nX,,\n,X,\n,,X", ["nevus", "nevus", "melanoma"]),
        (" benign, malignant, Unlabeled\n1,0,0\n0,1,0\n0,0,1", ["benign", "malignant", ""]),
        ("melanoma,other\nTRUE,FALSE\nFALSE,TRUE\nTRUE,FALSE", ["melanoma", "other", "melanoma"]),
        (
            "melanoma,seborrheic_keratosis\n1.0,0.0\n0.0,1.0\n0.0,0.0",
            ["melanoma", "seborrheic_keratosis", "nevus"],
        ),
        ("male,female,age\n1,0,50\n0,1,60\n1,0,70", ["", "", ""]),
        ("p_melanoma,p_nevus\n0.9,0.1\n0.2,0.8\n1.0,0.0", ["", "", ""]),
    ],
)
def test_a_column_for_each_class(text, labels):
    write_images(".", names := ["a.jpg", "b.jpg", "c.jpg"])
    lines = map(",".join, zip(["filename", *names], text.split("\n"), strict=True))
    assert list(read("\n".join(lines)).rows.label) == labels


@pytest.mark.parametrize(
    "header", ["img_id,diagnostic", "clinic,derm,diagnosis", "FileName,Class", "Image Name,Dx"]
)
def test_published_column_names_and_the_note_on_them(header):
    write_images(".", ["a.png"])
    *_, image, label = header.split(",")
    domain = read(f"{header}\n{'b.png,' * header.startswith('clinic')}a.png,NEV")
    assert cells(domain, "image", "label") == [["a.png", "nevus"]]
    image, label = image.lower().replace(" ", "_"), label.lower()
    assert domain.notes == (f"Columns: image from {image}; label from {label}.",)


def test_only_dermoscopic_rows_of_an_export_are_read():
    write_images("download", ["a.jpg", "b.jpg", "c.jpg"])
    rows = ["a,dermoscopic", "b,", "c,clinical: close-up", "d,RCM: tile", "e,TBP tile: overview"]
    Path("download/metadata.csv").write_text("\n".join(["isic_id,image_type", *rows]))
    domain = read_domain("download")
    assert list(domain.rows.image) == ["a", "b"]
    assert domain.notes[0].startswith("3 images left out as not dermoscopic: clinical: close-up 1")
    with pytest.raises(InputError, match=r"no dermoscopic image.*remove the column image_type"):
        read("isic_id,image_type\nc,clinical: overview")


def test_a_label_column_never_falls_back_on_one_that_was_turned_down():
    write_images(".", ["a.jpg", "b.jpg", "c.jpg"])
    Path("s.csv").write_text("image,diagnosis,histology\na.jpg,nv,mel\nb.jpg,mel,nv")
    Path("t.csv").write_text("image,diagnosis\nc.jpg,nv")
    with pytest.raises(InputError, match="t has no column 'histology'"):
        _ = DomainDataModule("s.csv", "t.csv", label_column="histology").target
    Path("t.csv").write_text("image,dx\nc.jpg,nv")
    target = DomainDataModule("s.csv", "t.csv", label_column="histology").target
    assert target.notes == ("Columns: image from image; label from dx; it has no histology.",)


@pytest.mark.parametrize("option", ["images", "image_column", "label_column", "patient_column"])
def test_an_option_for_tables_is_refused_without_one(option):
    write_images(".", ["f/mel/a.jpg", "f/nv/b.jpg", "other/c.jpg"])
    with pytest.raises(InputError, match=f"--{option}"):
        _ = DomainDataModule("f", **{option: "other"}).classes


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (",photo,verdict\n0,a.png,mel", "columns are: photo, verdict. .*--image_column 'photo'"),
        ("Visits\n\n,photo,verdict\n0,a.png,mel", "columns are: photo, verdict"),
        (",label\na.png,mel", "has no name. Call it image"),
        ("lesion_id,MEL,NV\nIL_1,1,0", "row for each image: join"),
        ("image,label\nIL_1,mel", "IL_1 is a folder. .*row for each image"),
    ],
)
def test_the_advice_fits_the_table(text, advice):
    write_images(".", ["IL_1/a.png"])
    with pytest.raises(InputError, match=advice):
        read(text)


DICOM = bytes(128) + b"DICM" + bytes(64)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.dcm", DICOM, "DICOM"),
        ("IM0001", DICOM, "DICOM"),
        ("a.zip", b"PK\3\4", "zip.*Unpack"),
        ("a.npz", b"PK\3\4", "NumPy"),
        ("model.ckpt", b"PK\3\4", "checkpoint"),
        ("metadata.jsonl", b'{"file_name": "a.png"}', "JSON Lines"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Excel 97.*xlsx"),
    ],
)
def test_other_formats_are_named_wherever_they_are_given(name, content, kind):
    Path("f").mkdir()
    Path("f", name).write_bytes(content)
    listed = [pd.DataFrame({"image": [cell]}) for cell in (f"f/{name}", Path(name).stem)]
    for given in (f"f/{name}", "f", *listed):
        with pytest.raises(InputError, match=kind) as error:
            read_domain(given)
        assert "(missing)" not in str(error.value)


def read_rows(header, *rows):
    write_images(".", [f"{number}.png" for number in range(len(rows))])
    lines = [f"image,{header}", *(f"{number}.png,{row}" for number, row in enumerate(rows))]
    Path("rows.csv").write_text("\n".join(lines))
    return read_domain("rows.csv").rows


@pytest.mark.parametrize(
    "header", ["PatientenID", "anon_patient_id", "Patient ID (pseudonym)", "NHS number", "case_id"]
)
def test_a_patient_column_is_found_by_its_words(header):
    rows = read_rows(f"label,patient_age,{header}", "mel,50,a", "nv,50,b")
    assert list(rows.patient) == ["a", "b"]


def test_a_column_in_which_melanoma_is_0_is_not_read_the_wrong_way_round():
    with pytest.raises(InputError, match="--label_column dx"):
        read_rows("dx,label", "mel,0", "nv,1")
    assert list(read_rows("dx,label", "mel,1", "nv,0").label) == ["1", "0"]
    assert list(read_rows("dx,label", "mel,0", "nv,0", "bcc,1").label) == ["0", "0", "1"]


def test_other_words_for_no_diagnosis_for_melanoma_and_for_not_dermoscopy():
    kinds = ["n.d.,", "in progress,", "8743/3,dermoscopic", "nv,non-dermoscopic"]
    assert list(read_rows("label,Imaging modality", *kinds).label) == ["", "", "melanoma"]
