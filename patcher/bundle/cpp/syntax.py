"""Names and text from a model, as C++ that means just that."""

import re
import unicodedata
from collections.abc import Iterable

# Keywords, and the macros of common systems that are in lower case.
_TAKEN = frozenset(re.findall(r"\w+", """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum errno
    explicit export extern false far float for friend goto i386 if inline int int8_t int16_t int32_t
    int64_t interface linux long math_errhandling mips mutable namespace near new noexcept not
    not_eq nullptr operator or or_eq patcher private protected public register reinterpret_cast
    requires return short signed sizeof small static static_assert static_cast stderr stdin stdout
    struct switch template this thread_local throw true try typedef typeid typename typeof uint8_t
    union unix unsigned using virtual void volatile wchar_t while xor xor_eq
"""))  # fmt: skip


def identifiers(names: Iterable[str]) -> list[str]:
    """All different. They are in lower case, so that none is a macro such as NULL."""
    found: list[str] = []
    for name in names:
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
        word = "_".join(re.findall(r"[a-z0-9]+", plain)) or "unnamed"
        first = word = f"n{word}" if word[0].isdigit() else f"{word}_" if word in _TAKEN else word
        number = 1
        while word in found:
            word = f"{first.rstrip('_')}_{(number := number + 1)}"
        found.append(word)
    return found


def quoted(text: str) -> str:
    """`?` is escaped too, as it could start a trigraph."""
    content = text.encode("utf-8", "replace")
    letters = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in content)
    return f'"{"".join(letters)}"'


def commented(text: str) -> str:
    return "// " + re.sub(r"[^ -~]|[\\?]", "_", text)


def braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"
