"""Names, text and formulas from a model, as C++ that means just that."""

import ast
import re
import unicodedata
from collections.abc import Iterable, Sequence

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
_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.USub: "-", ast.Not: "!",
    ast.And: "&&", ast.Or: "||", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=",
    ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_FUNCTIONS: dict[object, str] = {
    ast.FloorDiv: "floor_div", ast.Mod: "modulo", ast.Pow: "std::pow", "abs": "std::fabs",
    "float": "double", "round": "std::nearbyint", "math.ceil": "std::ceil",
    "math.floor": "std::floor", "math.sqrt": "std::sqrt", "math.trunc": "std::trunc",
}  # fmt: skip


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


def expression(formula: int | str, sizes: Sequence[str]) -> str:
    """In doubles, with the dynamic sizes as `s[0]` and so on."""

    def operand(node: ast.AST) -> str:
        is_bare = isinstance(node, ast.Constant | ast.Name | ast.Call)
        return text(node) if is_bare else f"({text(node)})"

    def text(node: ast.AST) -> str:
        match node:
            case ast.Constant(int(number) | float(number)):
                return repr(float(number))
            case ast.Name(name):
                return f"s[{sizes.index(name)}]"
            case ast.UnaryOp(op, term):
                return _OPERATORS[type(op)] + operand(term)
            case ast.BinOp(left, op, right) if type(op) in _FUNCTIONS:
                return f"{_FUNCTIONS[type(op)]}({text(left)}, {text(right)})"
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return f"{operand(left)} {_OPERATORS[type(op)]} {operand(right)}"
            case ast.BoolOp(op, terms):
                return f" {_OPERATORS[type(op)]} ".join(map(operand, terms))
            case ast.Call(ast.Name("min" | "max" as name), arguments):
                return f"(std::{name}<double>)({braced(map(text, arguments))})"
            case ast.Call(function, arguments):
                return f"{_FUNCTIONS[ast.unparse(function)]}({', '.join(map(text, arguments))})"
        raise ValueError(f"the formula {formula!r} has no form in C++")

    return str(formula) if isinstance(formula, int) else text(ast.parse(formula, mode="eval").body)
