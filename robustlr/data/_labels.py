"""The one rule by which every reader turns labels into classes.

Spellings that are surely one label are merged. Those that may be a slip or may be two classes are refused, and so are
the marks that programs write for a missing value.
"""

import collections
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence

# A classifier this large, such as ImageNet's, is there to be replaced. Its own data names the classes by codes.
PRETRAINING_CLASSES = 1000
MOST_CLASSES = 2**16
LONGEST_LABEL = 1000  # Characters.

# With ",000" it may be thousands.
_WHOLE = re.compile(r"(?:\+|(-))?(0|[1-9][0-9]*)(?:\.0*|,0{1,2}|,0{4,})?")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))
_MISSING = re.compile(r"|NA|\\N|NaT|(?i:n/a|n\.a\.|<na>|nan|null|\?+|#(n/a|null!|value!|ref!|div/0!|name\?|num!))")
_REGIONS = {"EU", "EMEA", "APAC", "ASIA", "LATAM"}
_MISSING_AMONG_NUMBERS = {"none", "na", "-", "--", ".", "\u2013", "\u2014"}


def class_names(
    counts: Mapping[str, int], where: Callable[[str], str], public: Collection[str] | None = None
) -> dict[str, str]:
    """The name of each label's class. A class that is spelt in one way keeps that spelling.

    Args:
        counts: How many examples have each label.
        where: Gives a place that has the label, for messages.
        public: Under a privacy budget, the labels of the public rows. They alone name the classes.
    """
    for label in counts:
        if len(label) > LONGEST_LABEL:
            raise ValueError(
                f"{where(label)}: a label has {len(label):,} characters, and the limit is {LONGEST_LABEL:,}. Mend it."
            )
    plain = {label: plain_label(label) for label in sorted(counts, key=lambda label: -counts[label])}
    _check_none_is_missing(plain, where)
    _check_spellings(plain, where)

    spellings = collections.defaultdict(list)
    for label in plain if public is None else set(public):
        spellings[plain[label]].append(label)
    for label, form in plain.items():
        if form not in spellings:
            raise ValueError(
                f"{where(label)}: the label {label!r:.40} is in training rows only, so the list of classes would give "
                "them away. Add a public dev or test row with it, an invented one if need be, or remove those rows."
            )
    return {label: spellings[form][0] if len(spellings[form]) == 1 else form for label, form in plain.items()}


def check_class_count(count: int, place: str) -> None:
    if count > MOST_CLASSES:
        raise ValueError(f"{place}: there are over {MOST_CLASSES:,} different labels, the limit. Are they classes?")


def plain_label(label: str) -> str:
    """What the spellings of one label share: `dog` for ` dog`, and `1` for `+1`, `1.0` and `1,0`."""
    text = " ".join(unicodedata.normalize("NFC", label.translate(_INVISIBLE)).split())
    if whole := _WHOLE.fullmatch(text.replace("\u2212", "-")):
        return whole[2] if whole[2] == "0" else (whole[1] or "") + whole[2]
    return text.capitalize() if text.lower() in ("true", "false") else text


def marks_missing(form: str) -> bool:
    """Whether programs write this plain label for a missing value."""
    return _MISSING.fullmatch(form) is not None


def _check_none_is_missing(plain: dict[str, str], where: Callable[[str], str]) -> None:
    forms = set(plain.values())
    marks = {form for form in forms if marks_missing(form)}
    others = forms - marks
    if others & _REGIONS or (len(others) > 2 and all(re.fullmatch("[A-Z]{2}", form) for form in others)):
        marks.discard("NA")  # North America, or Namibia.
    if any(len(form) == 1 and not form.isalnum() and form not in _MISSING_AMONG_NUMBERS for form in others):
        marks.discard("?")  # The classes are characters.
    words = {form for form in others if not _NUMBER.fullmatch(form)}
    if len(others - words) > 1 and all(word.lower() in _MISSING_AMONG_NUMBERS for word in words):
        marks |= words
    for label, form in plain.items():
        if form in marks:
            raise ValueError(
                f"{where(label)}: the label {label!r} marks a missing value. Label or remove such examples; if they "
                "are a class, give it another name."
            )


def _check_spellings(plain: dict[str, str], where: Callable[[str], str]) -> None:
    """`plain` has the commonest labels first, so the rarer spelling is the one that is named."""
    usual: dict[str | float, str] = {}
    for label, form in plain.items():
        first = usual.setdefault(_likeness(form), form)
        if form != first and max(len(form), len(first)) > 1:  # Single letters may differ in case.
            raise ValueError(
                f"{where(label)}: label is {first!r:.40} in other rows, got {label!r:.40}. Spell each class in one "
                "way, or give two classes names that differ more."
            )


def _likeness(form: str) -> str | float:
    if len(form) < 16 and _NUMBER.fullmatch(form) and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", form):
        return float(form.replace(",", "."))
    text = unicodedata.normalize("NFKC", form).casefold().replace("\u2019", "'")
    return re.sub(r"(?<=[^\W\d_])[-_](?=[^\W\d_])", " ", text).rstrip(".") or text


def spelling(name: str) -> str:
    """A class's name without the differences of case, and of `_` for a space."""
    return plain_label(name.removeprefix("LABEL_").replace("_", " ")).casefold()


def places_by_name(classes: Sequence[str], labels: Sequence[str]) -> list[int | None]:
    """For each label, the class of that name, or else the only one that is spelt alike."""
    if tuple(labels) == tuple(classes):
        return list(range(len(classes)))
    found: list[int | None] = [None] * len(labels)
    for spelt in (str, spelling):
        ours, theirs = (collections.Counter(map(spelt, names)) for names in (labels, classes))
        places = {spelt(name): place for place, name in enumerate(classes)}
        for index, key in enumerate(map(spelt, labels)):
            if found[index] is None and ours[key] == theirs[key] == 1:
                found[index] = places[key]
    return found


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
