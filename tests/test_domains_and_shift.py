from pathlib import Path

import pandas as pd
import pytest
from helpers import SHARED, needs_shared, table_of, write_images

from dermadapt import InputError, domains, shift
from dermadapt.reading.domain import read_domain
from dermadapt.reading.study import is_study_domain
from dermadapt.reports.shift import FLOOR

METADATA = SHARED / "data/metadata"
PUBLISHED = [
    "HAM10000_metadata.csv",
    "ISIC_2019_Training_GroundTruth.csv",
    "ISIC_2019_Training_Metadata.csv",
]


def test_the_rules_and_tables_that_other_commands_read(command):
    Path("ham.csv").write_text(
        "lesion_id,image_id,dx,age,localization\n"
        "1,a,mel,35.0,back\n1,second,mel,35.0,back\n2,b,nv,30.0,chest\n3,c,nv,60,ear\n"
        "4,d,nv,60,foot\n5,young,nv,20,face\n6,no_age,nv,,back\n7,other,bcc,60,back\n"
    )
    write_images("pictures", ["a.jpg", "b.jpg"])
    status, printed = command("domains", "ham.csv", "--out=out/domains")
    assert status == 0 and "465" in printed and "2 images not found" in printed
    found = {path.stem: list(pd.read_csv(path).image) for path in Path("out/domains").iterdir()}
    assert found == {
        "H": ["../../pictures/a.jpg"],
        "HA": ["../../pictures/b.jpg"],
        "HLH": ["c"],
        "HLP": ["d"],
    }
    assert list(read_domain("out/domains/H.csv").rows.label) == ["melanoma"]
    assert command("domains", "ham.csv", "--out=out/domains")[0] == 1


@needs_shared
@pytest.mark.parametrize(
    ("names", "count"),
    [
        (PUBLISHED, 8),
        (PUBLISHED[::-1], 8),
        (["paper_domains.csv"], 11),
        ([*PUBLISHED, "paper_domains.csv"], 11),
    ],
)
def test_public_metadata_gives_the_studys_images(names, count):
    listed = pd.read_csv(METADATA / "paper_domains.csv")
    found = domains([METADATA / name for name in names], "out").tables
    assert len(found) == count
    for name, table in found.items():
        expected = listed[listed.domain == name]
        assert set(zip(table.image, table.label, strict=True)) == set(
            zip(expected.image, expected.label, strict=True)
        )
        assert is_study_domain(name, table.label.value_counts().to_dict())
        assert name[0] == "M" or len(names) == 1 or (table.lesion_id != "").all()


@needs_shared
@pytest.mark.parametrize(
    ("name", "clinic", "made"),
    [
        ("isic_export_2024.csv", "M", {"M", "MA", "MLH"}),
        ("isic_export_2025_bcn20000.csv", "BCN20000", {"B", "BA", "BLH", "BLP"}),
        ("isic_export_site_hierarchy.csv", "B", {"BLP"}),
    ],
)
def test_archive_exports_need_their_clinic(name, clinic, made):
    with pytest.raises(InputError, match="--clinic"):
        domains(METADATA / name, "out")
    assert set(domains(METADATA / name, "out", clinic=clinic).tables) == made


def test_shift_tells_another_camera_from_the_same(clinics, command):
    source, settings = (
        table_of(clinics[0]),
        {"backbone": "test_resnet", "pretrained": False, "image_size": 32},
    )
    table = shift(source[:40], [source[40:].drop(columns="label"), clinics[1]], **settings)
    value = table.set_index(["measure", "class", "target"]).value.sort_index()
    for near in (FLOOR, "DataFrame (1)"):
        assert (
            value["colour_divergence", "all", "target"]
            > 5 * value["colour_divergence", "all", near]
        )
        assert value["domain_auroc", "all", "target"] > 0.9 > value["domain_auroc", "all", near]
        assert value["cosine_similarity", "all", "target"] < value["cosine_similarity", "all", near]
    assert set(table["class"][table.target == "target"]) == {"all", "melanoma", "nevus"}
    assert ((table.low <= table.value + 1e-9) & (table.value <= table.high + 1e-9)).all()
    flags = [f"--{name}={value}" for name, value in settings.items()]
    assert command("shift", *clinics, "--out=out", *flags)[0] == 0
    assert "Colour divergence" in Path("out/report.html").read_text()


def test_an_export_leaves_out_oral_lesions_and_clinical_photographs():
    Path("export.csv").write_text(
        "isic_id,Befund,age_approx,image_type,patient_id,anatom_site_1,anatom_site_4,anatom_site_special\n"
        "cheek,1,60,dermoscopic,P1,Head and neck,Cheek,\n"
        "photo,1,60,clinical: overview,P1,Head and neck,Cheek,\n"
        "oral,1,60,dermoscopic,P2,Head and neck,,oral or genital\n"
        "tongue,1,60,dermoscopic,P3,Head and neck,Mouth,\n"
        "back,0,60,dermoscopic,P4,Trunk,,\n"
    )
    reading = {"label_column": "Befund", "label_map": {1: "mel", 0: "nv"}}
    found = domains("export.csv", "out", clinic="B", **reading).tables
    assert {name: table.to_numpy().tolist() for name, table in found.items()} == {
        "B": [["back", "nevus", "", "P4"]],
        "BLH": [["cheek", "melanoma", "", "P1"]],
    }
