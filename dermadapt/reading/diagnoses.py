"""Reads a label as pathology sheets word it: every kind of melanoma is melanoma."""

import re
from difflib import get_close_matches

from dermadapt.reading.vocabulary import KNOWN, any_of, spelling, words

MELANOMA, NEVUS, METASTASIS = "melanoma", "nevus", "melanoma metastasis"

_SYNONYMS = {other: name for name, others in KNOWN["synonyms"].items() for other in others}
_WORDING = {name: any_of(patterns) for name, patterns in KNOWN["wording"].items()}
_DIAGNOSIS = f"(?:{MELANOMA}|{NEVUS})"
_BEFORE, _AFTER = _WORDING["denied_before"].pattern, _WORDING["denied_after"].pattern
_DENIED = re.compile(f"{_BEFORE} {_DIAGNOSIS}|{_DIAGNOSIS} {_AFTER}")
_MAYBE_DENIED = re.compile(rf"{_WORDING['negations'].pattern}[^,]* {_DIAGNOSIS}")
_MILLIMETRES = re.compile(r"(?<=\d) ?mm\b")


def usual_name(label: object) -> str:
    """A label's spelling, or the class that it is only another name for.

    >>> [usual_name(label) for label in ["MEL", "Naevus ", "Blue naevus"]]
    ['melanoma', 'nevus', 'blue naevus']
    """
    text = spelling(label)
    return str(_SYNONYMS.get(text, text))


def class_name(label: object) -> str:
    """The class that a label stands for, which is empty if it gives no sure diagnosis.

    >>> [class_name(label) for label in ["SSM", "Lentigo maligna", "Compound naevus", "Lentigo"]]
    ['melanoma', 'melanoma', 'nevus', 'lentigo']
    >>> [class_name(label) for label in [1.0, "n/a", "pending", "rule out melanoma"]]
    ['1', '', '', '']
    """
    name = usual_name(label)
    if name in KNOWN["blank_labels"] or _has_no_diagnosis(name):
        return ""
    text = _in_plain_words(name)
    stated = _DENIED.sub("", text)
    has_melanoma, has_nevus = MELANOMA in stated.split(), NEVUS in stated.split()
    if (MELANOMA in text.split() or has_nevus) and _says("doubts", text):
        return ""
    if (has_melanoma or has_nevus) and _MAYBE_DENIED.search(stated):
        return ""
    if has_melanoma:
        return _melanoma_class(stated, has_nevus)
    # An abbreviation among unknown words may be a melanoma, which must not become a negative.
    if _says("melanoma_abbreviations", stated) and not _is_negated(stated):
        return ""
    if has_nevus and "malignant" in stated.split():
        return ""
    is_melanocytic = not (_says("other_nevi", stated) or _says("other_diagnoses", stated))
    return NEVUS if has_nevus and is_melanocytic else name


def only_mentions_diagnosis(name: str) -> bool:
    """Whether a name has melanoma or nevus among words that do not describe one.

    >>> only_mentions_diagnosis("melanoma_study"), only_mentions_diagnosis("Melanoma in situ")
    (True, False)
    """
    is_kind = class_name(name) in (MELANOMA, NEVUS)
    return is_kind and _has_other_words(_in_plain_words(usual_name(name)))


def _says(kind: str, text: str) -> bool:
    return _WORDING[kind].search(text) is not None


def _has_no_diagnosis(name: str) -> bool:
    return _WORDING["no_diagnosis"].fullmatch(words(name)) is not None


def _is_negated(text: str) -> bool:
    return _WORDING["denied_before"].match(text) is not None


def _in_plain_words(name: str) -> str:
    """A label's words, with `melanoma` and `nevus` for each way to write those."""
    name = re.sub(r"\b(?:[a-z]\.)+[a-z]\b", lambda dotted: dotted[0].replace(".", ""), name)
    text = words(re.sub(r"[;:]|\.\s", ",", name), keep="?/,")
    text = _MILLIMETRES.sub("", re.sub(r"melanom(as?|es?)?", r" \g<0> ", text))
    text = " ".join(MELANOMA if _is_misspelt_melanoma(word) else word for word in text.split())
    for diagnosis in (MELANOMA, NEVUS):
        text = _WORDING[diagnosis].sub(diagnosis, text)
    expanded = text
    for diagnosis in (MELANOMA, NEVUS):
        expanded = _WORDING[f"{diagnosis}_abbreviations"].sub(diagnosis, expanded)
    return text if _has_other_words(expanded) else expanded


def _has_other_words(text: str) -> bool:
    return bool(set(_WORDING["qualifiers"].sub("", text).split()) - {MELANOMA, NEVUS})


def _is_misspelt_melanoma(word: str) -> bool:
    return word.startswith("m") and bool(get_close_matches(word, [MELANOMA], cutoff=0.85))


def _melanoma_class(text: str, has_nevus: bool) -> str:
    has_another = has_nevus or _says("other_diagnoses", text)
    if has_another and _says("alternatives", text):
        return ""
    if has_nevus and not _says("links", text.replace("in situ", "")):
        return ""
    if "benign melanoma" in text:
        return ""
    is_metastasis = _says("metastasis", _WORDING["not_metastasis"].sub("", text))
    return METASTASIS if is_metastasis else MELANOMA
