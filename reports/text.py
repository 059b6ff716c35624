"""Keep users' text as text in each language that we write."""

import re
import struct


def printable(text: str) -> str:
    """One line, with no control characters."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def counted(number: object, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def in_powershell(text: str) -> str:
    """An expression in ASCII. Windows PowerShell reads a file as ANSI, in which UTF-8's bytes can be quotes."""

    def by_number(found: re.Match[str]) -> str:
        units = struct.iter_unpack("<H", found[0].encode("utf-16-le", "surrogatepass"))
        return "' + " + "".join(f"[char]0x{unit:04x} + " for (unit,) in units) + "'"

    return "'" + re.sub(r"[^ -~]+", by_number, text.replace("'", "''")) + "'"


def in_c_comment(text: str) -> str:
    """Safe in either kind of C comment: nothing that ends one, opens one, or joins the next line."""
    text = printable(text).replace("\\", "/")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)


def in_markdown(text: str) -> str:
    """An underscore inside a word starts no emphasis, so type names stay as they are."""
    return re.sub(r"[\\`*\[\]<>|~&#$@!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", printable(text))
