"""Keep users' text as text in each language that we write."""

import re


def printable(text: str) -> str:
    """One line, with no control characters."""
    return "".join(char if char.isprintable() else " " for char in text)


def in_c_comment(text: str) -> str:
    """Safe in either kind of C comment: nothing that ends one, opens one, or joins the next line."""
    text = printable(text).replace("\\", "/").replace("??", "? ?")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)


def c_string(text: str) -> str:
    plain = re.compile(rb"[A-Za-z0-9 ()+,.:_-]")
    return (
        '"' + "".join(chr(b) if plain.match(bytes([b])) else f"\\{b:03o}" for b in text.encode(errors="replace")) + '"'
    )


def c_name(text: str) -> str:
    return "_".join(re.findall(r"[A-Z0-9]+", text.upper())) or "X"


def in_markdown(text: str) -> str:
    """An underscore inside a word starts no emphasis, so type names stay as they are."""
    return re.sub(r"[\\`*\[\]<>|~&#$@!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", printable(text))
