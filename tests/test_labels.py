"""Labels as clinics word them, `label_map`, and the options that choose classes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import SHARED, TINY_ADAPT, TINY_FLAGS, needs_shared, table_of, tiny_data, write_images
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

from dermadapt import InputError, adapt, classify
from dermadapt.model.checkpoint import KEY
from dermadapt.reading.domain import read_domain
from dermadapt.workflows.adapt.settings import Settings

WORDINGS = {
    "melanoma": """Melanoma in situ | melanoma (less than 0.76 mm) | melanoma (0.76 to 1.5 mm)
        | Lentigo maligna | Lentigo maligna melanoma | MM | MIS | LMM | SSM | ALM | Melanoma, NOS
        | SSM, Breslow 0.8mm, pT1a | MM in situ | melanoma-acral-lentiginous | MalignantMelanoma
        | Melanoma arising in naevus | Nevus-associated melanoma | Naevoid melanoma | Mélanome
        | Blue nevus-like melanoma | Non-ulcerated melanoma | Melanoma, no metastasis | C43.5
        | Melanoma in situ, no invasive melanoma | Melanoma, not otherwise specified | melanona
        | Malignes Melanom | 2. Melanoma | Melanoma, 1 mm or more | consistent with melanoma
        | Melanoma with satellite nodules | Melanoma, free margins | Melanoma in a dysplastic nevus
        | Malignant melanocytic proliferations (Melanoma) | Melanoma mimicking a nevus
        | M.M. | SSM 0.4 mm left arm | Melanoma Invasive, Resembling blue nevus""",
    "nevus": """Compound naevus | Nevus, NOS, Junctional | reed or spitz nevus | Blue nævus | NEV
        | clark nevus | Dysplastic nevus with severe atypia | Atypical mole | IDN | Nävuszellnävus
        | Compound nevus, negative for melanoma | Nevus; no evidence of malignant melanoma
        | Naevus 4 mm | Melanoma-like nevus | Nevus mimicking melanoma | melanocytic_Nevi
        | Spitz | Lentiginous nevus | Nevus, no atypia | nevus, melanoma ruled out""",
    "melanoma metastasis": """Melanoma metastasis | Metastatic melanoma | melanoma_mets
        | In-transit melanoma | MM metastasis | Cutaneous metastasis of malignant melanoma""",
    "": """rule out melanoma | r/o melanoma | melanoma? | ?MM | Suspicious for melanoma | pending
        | Nevus vs melanoma | nevus/melanoma | Nevus, cannot exclude melanoma | probable nevus
        | melanoma or bcc | history of melanoma | Melanoma Skin Cancer Nevi and Moles | TBD
        | Histology pending | awaiting histology | not biopsied | Malignant blue nevus | #N/A
        | nevus with MM focus | no clear features of melanoma | melanoma not excluded""",
    None: """lentigo | solar lentigo | lentigo simplex | non-melanoma | nonmelanoma | not melanoma
        | no_melanoma | non-melanoma skin cancer | melanoma negative | pseudomelanoma | nmsc
        | epidermal nevus | nevus sebaceus | melanosis | melasma | melanoacanthoma | bcc 4 mm
        | atypical melanocytic proliferation | melanocytoma | bcc and nevus | non-mel | scar
        | flat melanotic pigmentations - not melanocytic nevus | mouse | mobile_phone""",
}


def labelled(labels, folder="source"):
    names = [f"{folder}/{number}.png" for number in range(len(labels))]
    write_images(".", names, seed=len(folder))
    return pd.DataFrame({"image": names, "label": labels})


def classes_of(labels, **settings):
    return list(tiny_data(labelled(labels), **settings).sources[0].rows.label)


def notes(data):
    return " ".join(note for domain in data.splits.summary for note in domain["notes"])


@pytest.mark.parametrize("right", WORDINGS)
def test_each_wording_gets_its_class(right):
    labels = [label.strip() for label in WORDINGS[right].split("|")]
    expected = {label: label if right is None else right for label in labels}
    assert dict(zip(labels, classes_of(labels), strict=True)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_case_padding_and_separators_do_not_change_a_class(seed):
    rng = np.random.default_rng(seed)
    for right in ("melanoma", "nevus", "melanoma metastasis", ""):
        labels = [label.strip() for label in WORDINGS[right].split("|")]
        cases = rng.choice([str.upper, str.lower, str.title], len(labels))
        gaps = rng.choice([" ", "  ", "_", "\xa0"], len(labels))
        retyped = [f" {c(x).replace(' ', g)} " for x, c, g in zip(labels, cases, gaps, strict=True)]
        found = dict(zip(retyped, classes_of(retyped), strict=True))
        assert found == dict.fromkeys(retyped, right)


def test_the_summary_names_what_was_merged_and_what_was_unsure():
    data = tiny_data(labelled(["MM", "SSM", "SSM", "Blue naevus", "NV", "melanoma?"]))
    assert data.splits.summary[0]["classes"] == {"melanoma": 3, "nevus": 2}
    assert "Read as melanoma: mm 1, ssm 2." in notes(data)
    assert "among them melanoma? 1" in notes(data)


@needs_shared
def test_milks_full_wording_agrees_with_its_labels():
    table = SHARED / "data/domains/MILK.csv"
    short, full = (tiny_data(table, label_column=c).sources[0] for c in ("label", "diagnosis"))
    for name in ("melanoma", "nevus"):
        assert (short.rows.label == name).equals(full.rows.label == name)


@pytest.mark.parametrize(
    ("labels", "label_map", "right"),
    [
        ([1.0, 0.0], {1: "MEL", 0: "Naevus"}, ["melanoma", "nevus"]),
        ([1, 0], "{1: 0, 0: 1}", ["0", "1"]),
        (["Yes", "no"], {True: "melanoma", False: "nevus"}, ["melanoma", "nevus"]),
        (["007", "no", "x"], "{007: a, no: b, x: null}", ["a", "b", ""]),
        (["SSM", "bcc", "nv"], {"mel": "cancer", "bcc": "cancer"}, ["cancer", "cancer", "nevus"]),
        (["MIS", "SSM"], {"melanoma": "invasive", "MIS": "in situ"}, ["in situ", "invasive"]),
        (["Blue nevus", "nevus"], {"blue nevus": "blue nevus"}, ["blue nevus", "nevus"]),
        ([2, 1], {2: "Melanoma in situ", 1: "melanoma"}, ["melanoma", "melanoma"]),
        (["unknown", "MM?"], {"unknown": "nv", "mm?": "mel"}, ["nevus", "melanoma"]),
        (["bcc", "nv"], {"bcc": "melanoma or bcc", "scc": "x"}, ["melanoma or bcc", "nevus"]),
    ],
)
def test_label_map_renames_and_merges_once(labels, label_map, right):
    data = tiny_data(labelled(labels), label_map=label_map)
    again = tiny_data(data.sources, label_map=label_map)
    assert list(data.sources[0].rows.label) == list(again.sources[0].rows.label) == right


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        (["mel", "nv"], {"label_map": "{1:melanoma}"}, "space after each colon"),
        (["mel", "nv"], {"label_map": "mel=a"}, "must map labels"),
        (["mel", "nv"], {"label_map": "{1: a, 1.0: b}"}, "two classes"),
        (["mel", "nv"], {"label_map": "{malignant: [mel, bcc]}"}, "has several"),
        (["mel", "nv"], {"label_map": {1: "mel"}}, "changes nothing"),
        (["mel", "benign"], {"label_map": {"mel": 1, "benin": 0}}, "'benin'.*'benign'"),
        (["0", "1", "see report"], {}, "codes 0, 1 beside the labels see report"),
        (["0", "1", "9"], {}, "beside the labels 9"),
        (["yes", "no", "maybe"], {}, "beside the labels maybe"),
        (["0", "1", "mel", "nv"], {"positive": 1}, "--label_map"),
        (["MIS", "SSM"], {}, "mis, ssm are all read as melanoma"),
        (["MIS", "SSM", "nv"], {"positive": "MIS"}, "is read as melanoma"),
        (["blue nevus", "nv", "mel"], {"classes": ["blue nevus", "mel"]}, "is read as nevus"),
    ],
)
def test_labels_whose_meaning_is_not_sure_are_refused(labels, settings, cause):
    with pytest.raises(InputError, match=cause):
        _ = tiny_data(labelled(labels), **settings).classes


@pytest.mark.parametrize(
    ("labels", "settings", "names", "positive"),
    [
        (["0", "1", "pending"], {}, ("0", "1"), "1"),
        (["0", "1", "see report"], {"classes": [0, 1]}, ("0", "1"), "1"),
        (["0", "1", "2"], {}, ("0", "1", "2"), None),
        (["Yes", "No"], {}, ("no", "yes"), "yes"),
        (["MM", "SSM", "nv"], {"positive": "MM"}, ("melanoma", "nevus"), "melanoma"),
        (["melanoma?", "nv"], {"positive": "melanoma?"}, ("melanoma?", "nevus"), "melanoma?"),
    ],
)
def test_the_classes_and_the_positive_one(labels, settings, names, positive):
    classes = tiny_data(labelled(labels), **settings).classes
    assert (classes.names, classes.positive) == (names, positive)


@pytest.mark.parametrize("other", [[1, 0], ["malignant", "benign"]])
def test_sources_with_different_schemes_need_a_map(other):
    sources = [labelled(["mel", "nv"]), labelled(other, "second source")]
    with pytest.raises(InputError, match="--label_map"):
        _ = tiny_data(sources).classes
    label_map = dict(zip(other, ["mel", "nv"], strict=True))
    assert tiny_data(sources, label_map=label_map).classes.names == ("melanoma", "nevus")


def as_codes(table, name):
    rows = table_of(table)
    rows.assign(label=(rows.label == "melanoma").astype(int)).to_csv(name, index=False)
    return name


def test_every_command_takes_label_map(adapted, clinics, command):
    source, target = as_codes(clinics[0], "s.csv"), as_codes(clinics[1], "t.csv")
    model, option = adapted.folder / "model.ckpt", ["--label_map", "{1: melanoma, 0: nevus}"]
    tiny = ["--backbone=test_resnet", "--pretrained=false", "--image_size=32"]
    for arguments in (
        ["classify", model, target, "--out=a.csv"],
        ["test", "--ckpt_path", model, "--data.target", target],
        ["shift", source, target, "--out=shift", *tiny],
    ):
        status, printed = command(*arguments, *option)
        assert status == 0 and "Read as melanoma: 1 31." in printed, printed
    assert "Rename them with --label_map" in command("classify", model, target, "--out=b.csv")[1]


def test_fit_takes_label_map_from_a_config(clinics, command):
    data = {"source": as_codes(clinics[0], "s.csv"), "steps_per_epoch": 1}
    data["label_map"] = {1: "mel", 0: "nv", "see report": None}
    Path("c.yaml").write_text(yaml.safe_dump({"data": data, "trainer": {"max_epochs": 1}}))
    status, printed = command("fit", "--config=c.yaml", "--model.strategy=SourceOnly", *TINY_FLAGS)
    assert status == 0 and "melanoma 31, nevus 30" in printed, printed


def test_adapt_with_a_map_equals_adapt_with_names(adapted, clinics):
    source, target = as_codes(clinics[0], "s.csv"), as_codes(clinics[1], "t.csv")
    result = adapt(source, target, "a", label_map={np.int64(1): "mel", 0: "nv"}, **TINY_ADAPT)
    assert result.metrics["target"] == adapted.metrics["target"]
    assert Settings.gather("a/config.yaml", {}).reading()["label_map"] == {"1": "mel", "0": "nv"}


def test_classes_and_positive_act_on_a_stored_model_or_are_refused(adapted, clinics, command):
    model = adapted.folder / "model.ckpt"
    assert classify(model, clinics[1], classes=["NV"], positive="mel").scores["images"] == 30
    for start in (
        ["classify", model, clinics[1], "--out=a.csv"],
        ["test", "--ckpt_path", model, "--data.target", clinics[1]],
    ):
        assert "trained with the positive class melanoma" in command(*start, "--positive=nv")[1]
        assert "The model has no class bcc" in command(*start, "--classes", "mel", "bcc")[1]
        assert "left out of scores: melanoma 31" in command(*start, "--classes=nevus")[1]


def test_a_model_whose_classes_are_kinds_still_scores(adapted, clinics):
    stored = torch.load(adapted.folder / "model.ckpt")
    stored[KEY] |= {"classes": ["mm", "compound naevus"], "positive": "mm", "detected": {"mm": 1.0}}
    torch.save(stored, "old.ckpt")
    target = table_of(clinics[1]).replace({"melanoma": "MM", "nevus": "Compound naevus"})
    scores = classify("old.ckpt", target).scores
    assert (scores["images"], scores["auroc"]) == (61, adapted.metrics["target"]["auroc"])


class Wrapper(Dataset):
    def __init__(self, inner, change=int, length=None):
        self.inner, self.change, self.length = inner, change, length or len(inner)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image, label = self.inner[index]
        return image, self.change(label)


def test_class_names_survive_subsets_joins_and_wrappers():
    write_images(".", ["a/melanoma/1.png", "a/nevus/2.png", "b/bcc/3.png", "b/melanoma/4.png"])
    first, second = ImageFolder("a"), ImageFolder("b")
    joined = ConcatDataset([Subset(first, torch.tensor([1, 0])), Wrapper(second)])
    right = ["nevus", "melanoma", "bcc", "melanoma"]
    assert list(read_domain(joined).rows.label) == right
    part = random_split(joined, [3, 1], torch.Generator().manual_seed(0))[0]
    assert list(read_domain(Wrapper(part)).rows.label) == [right[n] for n in part.indices]
    for renumbered in (Wrapper(first, lambda y: 1 - y), ImageFolder("a", None, lambda y: 1 - y)):
        assert list(read_domain(renumbered).rows.label) == ["1", "0"]
    with pytest.raises(InputError, match="attribute `classes`"):
        read_domain(Wrapper(first, length=1))


def test_labels_and_ids_of_a_dataset_as_tensors():
    images = torch.rand(3, 3, 8, 8)
    one_hot = torch.tensor([[0.0, 1], [1, 0], [0, 0]])
    assert list(read_domain(TensorDataset(images, one_hot)).rows.label) == ["1", "0", ""]
    column = torch.tensor([[1.0], [0], [torch.nan]])
    assert list(read_domain(TensorDataset(images, column)).rows.label) == ["1", "0", ""]
    for unclear in (one_hot + 0.1, torch.ones(3, 2), images):
        with pytest.raises(InputError, match="label of item 0"):
            read_domain(TensorDataset(images, unclear))
    items = [{"image": images[0], "lesion_id": i} for i in (torch.tensor(7), 7.0, None, np.nan)]
    assert list(read_domain(items).rows.lesion) == ["7", "7", "", ""]


@pytest.mark.parametrize(
    "names", [{"class_names": ["mel", "nv"]}, {"idx_to_class": {1: "nv", 0: "mel"}}]
)
def test_a_wrapper_that_shuffles_must_name_its_classes(names):
    class Shuffled(Wrapper):
        def __getitem__(self, index):
            return self.inner[[0, 2, 1, 3][index]]

    write_images("f", ["mel/a.png", "mel/b.png", "nv/c.png", "nv/d.png"])
    dataset = Shuffled(ImageFolder("f"))
    with pytest.raises(InputError, match="which label is which"):
        read_domain(dataset)
    vars(dataset).update(names)
    assert list(read_domain(dataset).rows.label) == ["melanoma", "nevus", "melanoma", "nevus"]
