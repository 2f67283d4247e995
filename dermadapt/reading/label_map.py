"""Gives a domain's labels their classes: the user's `label_map` first, then the usual names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

import yaml

from dermadapt.errors import InputError, short_list
from dermadapt.reading.diagnoses import class_name, usual_name
from dermadapt.reading.domain import Domain
from dermadapt.reading.vocabulary import KNOWN, map_distinct, spelling

LabelMap = dict[str | int, str | int | bool | None] | str | None

# YAML reads an unquoted `yes` or `no` as a truth value, so a config's key may have been either.
_TRUTH_VALUES = {"true": ("yes", "on"), "false": ("no", "off")}
_SHORT_CLASSES = ["nv", *KNOWN["one_hot"]["classes"]]
_EXAMPLE = "'{1: melanoma, 0: nevus}'"


def parse_label_map(given: object) -> dict[str, str]:
    """A mapping, or its YAML, with each label in one spelling. Empty text stands for no label.

    >>> parse_label_map("{1: MEL, 0.0: Nevus, pending: null}")
    {'1': 'mel', '0': 'nevus', 'pending': ''}
    """
    pairs = _pairs(given) if given is not None else []
    parsed: dict[str, str] = {}
    for label, name in pairs:
        if isinstance(name, list | tuple | set | dict):
            raise InputError(
                f"label_map gives each label one class, but {label!r} has several. To merge "
                "labels, give them the same class: '{melanoma: malignant, bcc: malignant}'."
            )
        name = "" if name is None or spelling(name) in ("null", "~") else spelling(name)
        if usual_name(parsed.setdefault(spelling(label), name)) != usual_name(name):
            raise InputError(f"label_map gives the label {label!r} two classes. Keep one.")
    return parsed


def _pairs(given: object) -> list[tuple[object, object]]:
    if isinstance(given, Mapping):
        return list(given.items())
    try:
        # As nodes, which keep `007` and `no` as they are written, and a key that is repeated.
        node = yaml.compose(given, yaml.BaseLoader) if isinstance(given, str) else None
    except yaml.YAMLError:
        node = None
    # Without a space after its colon, `1:melanoma` is a key that has no value.
    if isinstance(node, yaml.MappingNode) and not any(
        not isinstance(key, yaml.ScalarNode) or (":" in key.value and not name.value)
        for key, name in node.value
    ):
        return [(key.value, name.value) for key, name in node.value]
    raise InputError(
        f"label_map must map labels to classes, with a space after each colon, as in {_EXAMPLE}. "
        f"It is {given!r}."
    )


def relabel(domain: Domain, label_map: Mapping[str, str], names: Collection[str] = ()) -> Domain:
    """The domain with `label_map` applied. Applying it twice gives the same result.

    Args:
        domain: The domain.
        label_map: From `parse_label_map`.
        names: Classes that exist already, such as a stored model's. A label that spells one of
            these is that class, even if it would otherwise be merged into another.
    """
    # The user's own classes: a label mapped to itself, or a name that is no diagnosis to us.
    own = [usual_name(name) for label, name in label_map.items() if name == label]
    own += [n for n in label_map.values() if not class_name(n) and n not in KNOWN["blank_labels"]]
    existing = {name: name for name in own} | {usual_name(name): name for name in names}
    existing |= {name: name for name in names}

    def class_of(label: str) -> str:
        key = _key_for(label, label_map)
        wanted = label if key is None else label_map[key]
        meanings = wanted, usual_name(wanted), class_name(wanted)
        return next((existing[name] for name in meanings if name in existing), meanings[-1])

    labels = map_distinct(domain.rows["given_label"], class_of)
    if labels.equals(domain.rows["label"]):
        return domain
    return replace(domain, rows=domain.rows.assign(label=labels))


def without_numbered_folders(
    target: Domain, label_map: Mapping[str, str], names: Collection[str]
) -> Domain:
    """Drop labels from folders named by numbers or initials, unless all of those are classes."""
    if not target.has_class_folders:
        return target
    pairs = set(zip(target.rows["given_label"], target.rows["label"], strict=True))
    # `MM` beside `NV` is a diagnosis, but beside `JK` it is a person.
    initials = 1 if len({name for _, name in pairs if name in names}) > 1 else 2
    numbered = {
        (folder, name)
        for folder, name in pairs
        if folder.isdigit() or (0 < len(folder) <= initials and folder not in _SHORT_CLASSES)
    }
    if all(n in names or f in label_map for f, n in numbered):
        return target
    is_numbered = target.rows["given_label"].isin([folder for folder, _ in numbered])
    return replace(
        target, rows=target.rows.assign(label=target.rows["label"].mask(is_numbered, ""))
    )


def check_label_map(label_map: Mapping[str, str], domains: Sequence[Domain]) -> None:
    """Refuse a misspelt label, and a map that fits none of the labels."""
    labels = {label: _key_for(label, label_map) for d in domains for label in _given_labels(d)}
    unused = [key for key in label_map if key not in labels.values()]
    unmapped = [label for label, key in labels.items() if key is None and label]
    spellings = list({name: None for label in unmapped for name in (label, class_name(label))})
    for key in unused:
        if close := get_close_matches(key, spellings, 1, cutoff=0.85):
            raise InputError(
                f"label_map has {key!r}, which no image is labelled, but not {close[0]!r}. "
                "Mend the spelling, or add that label too."
            )
    # A map that is meant for a target must not fail because the target's labels were deleted.
    is_labelled = all(any(_given_labels(domain)) for domain in domains)
    if unused and len(unused) == len(label_map) and is_labelled:
        raise InputError(
            f"label_map changes nothing: no image is labelled {short_list(unused)}. Its keys must "
            f"be among the labels {short_list(unmapped, 20)}. Mend it, or leave it out."
        )


def _given_labels(domain: Domain) -> list[str]:
    return list(domain.rows["given_label"].unique())


def _key_for(label: str, label_map: Mapping[str, str]) -> str | None:
    """The entry for a label's own spelling, or else the one for its class."""
    if label in label_map:
        return label
    for name in filter(None, (usual_name(label), class_name(label))):
        for key in label_map:
            if name in (usual_name(key), *_TRUTH_VALUES.get(key, ())):
                return key
    return None
