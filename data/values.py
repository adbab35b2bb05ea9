"""What the text in a cell means: missing, a number, an event or a class."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from gigamil.data.errors import InputError
from gigamil.data.tables import Cell, Table, fold

_MISSING = {
    *("", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "null", "\\n", "?", "."),
    *("-", "--", "'--", "\u2013", "\u2014", "missing", "unknown", "not available", "not reported"),
    *("not applicable", "not evaluated", "discrepancy"),
}
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|name\?|null!|num!|ref!|value!)")
_YES = {"1", "true", "t", "yes", "y"}
_NO = {"0", "false", "f", "no", "n"}
_HAPPENED = {"dead", "deceased", "died", "death", "event", "recurred/progressed", "progression"}
_DID_NOT = {"alive", "living", "censored", "diseasefree", "disease free"}
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,]0{1,2}")
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}


def is_missing(text: str) -> bool:
    folded = fold(text).strip("[]")
    return folded in _MISSING or bool(_SPREADSHEET_ERROR.fullmatch(folded))


def class_key(text: str) -> str:
    """Equal for spellings of one class: `Tumor` and `tumor`, `1` and `1.0`."""
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else fold(text)


def commonest_spellings(texts: Iterable[str]) -> dict[str, str]:
    spellings: dict[str, str] = {}
    for text, _ in sorted(Counter(texts).items(), key=lambda item: (-item[1], item[0].swapcase())):
        key = class_key(text)
        spellings.setdefault(key, key if _WHOLE.fullmatch(text) else " ".join(text.split()))
    return spellings


def is_flag(text: str) -> bool:
    """Whether it is a bare yes or no, which does not say what of."""
    return class_key(text) in _YES | _NO


def parse_event(cell: Cell, *, one_means_censored: bool) -> bool:
    """Words such as `Dead` mean what they say; only flags depend on the column's sense."""
    code, colon, word = (part.strip() for part in class_key(cell.text).partition(":"))
    word = word if colon else code
    if word in _HAPPENED | _DID_NOT:
        return word in _HAPPENED
    if code in _YES | _NO:
        return (code in _YES) != one_means_censored
    raise InputError(f"{cell.place}: '{cell.text}' is no event; use 0/1, true/false or Dead/Alive")


def parse_number(cell: Cell) -> float:
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))", "", cell.text).replace("\u2212", "-")
    if "." in text or "," in text:
        text = _with_decimal_point(text, cell)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or "_" in text:
        raise InputError(f"{cell.place}: '{cell.text}' is not a number")
    return number


def _with_decimal_point(text: str, cell: Cell) -> str:
    last = max(".,", key=text.rfind)
    if _GROUPED[last].fullmatch(text):
        decimal = _decimal_mark(cell.table, cell.column)
        if decimal is None and text.count(last) == 1:
            raise InputError(
                f"{cell.place}: '{text}' may be {text.replace(last, '')} or "
                f"{float(text.replace(last, '.'))!r}; save numbers without thousands separators, "
                "or with other than three decimals"
            )
        if decimal != last or text.count(last) > 1:
            return text.replace(last, "")
    whole, _, fraction = text.rpartition(last)
    other = _OTHER_MARK[last]
    return f"{whole.replace(other, '') if _GROUPED[other].fullmatch(whole) else whole}.{fraction}"


@lru_cache(maxsize=8)
def _decimal_mark(table: Table, column: str) -> str | None:
    """The mark that the column's other values show to be decimal; None if they leave doubt."""
    texts = [cell.text for cell in table.cells(column) if re.fullmatch(r"[\d.,]+", cell.text)]
    marked = [(max(".,", key=text.rfind), text) for text in texts if not text.isdigit()]
    proven = {mark for mark, text in marked if not _GROUPED[mark].fullmatch(text)}
    if proven:
        return proven.pop() if len(proven) == 1 else None
    native = "," if table.delimiter == ";" else "."
    # 850 beside 1.234 looks like days with a thousands mark, unless the cells hold real numbers.
    beside_whole_numbers = len(marked) < len(texts) and table.delimiter is not None
    only_native = {mark for mark, _ in marked} == {native}
    return native if only_native and not beside_whole_numbers else None
