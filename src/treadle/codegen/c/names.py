"""Choosing C identifiers that keep users' names, and mean nothing else to a compiler or its standard headers."""

import re
from collections.abc import Iterable

from treadle.ir.expr import FLOAT_FUNCTIONS
from treadle.ir.printer.identifiers import Identifiers


def _words(text: str, suffixes: Iterable[str] = ("",)) -> frozenset[str]:
    return frozenset(word + suffix for word in text.split() for suffix in suffixes)


_KEYWORDS = _words("""
    alignas alignof asm auto bool break case char const constexpr continue default do double else enum extern false
    float for goto if inline int long nullptr register restrict return short signed sizeof static static_assert struct
    switch thread_local true typedef typeof typeof_unqual union unsigned void volatile while
""")
_MACROS = _words("""
    NULL NAN INFINITY MAXFLOAT EOF BUFSIZ errno stdin stdout stderr math_errhandling linux unix i386 mips sparc sun
    L_tmpnam L_ctermid P_tmpdir NFDBITS WNOHANG WUNTRACED WSTOPPED WEXITED WCONTINUED WNOWAIT BYTE_ORDER
""")
_RESERVED_STEMS = re.compile(
    r"_|td_|TD_|treadle_|omp_"
    r"|(FE|FP|SEEK|EXIT|MATH|FD)_[A-Z0-9]+$|HUGE_VAL|[A-Z]+_ENDIAN$|M_(E|LOG2E|LOG10E|LN2|LN10|\d?_?(PI|SQRT)\w*)$"
    r"|(U?INT\w*|SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT|RAND|FILENAME|FOPEN|TMP|MB_CUR)_(MIN|MAX|WIDTH|C)$"
    r"|(u?int\w*|s?size|ptrdiff|wchar|float|double|max_align|fenv)_t$|[fiu]\d+x\d+$"
)
"""Families of macros and types, and the prefixes of generated code's own names."""
_CALLED = _words(" ".join({*FLOAT_FUNCTIONS, "fabs", "fma", "nearbyint"} - {"round"}), ("", "f"))
"""What a function's body may call, and so a variable must not hide."""

_MATH = """
    cbrt erfc fabs fdim fma fmax fmin frexp hypot ilogb ldexp lgamma llrint llround logb lrint lround modf nan nearbyint
    nextafter nexttoward remainder remquo rint scalbln scalbn tgamma
"""
HEADERS = {
    **dict.fromkeys(_words(" ".join((_MATH, *FLOAT_FUNCTIONS)), ("", "f", "l")), "math.h"),
    **dict.fromkeys(_words("memchr memcmp memcpy memmove memset strcat strchr strcmp strcpy strlen"), "string.h"),
    **dict.fromkeys(_words("abort abs calloc div exit free labs llabs malloc qsort rand realloc srand"), "stdlib.h"),
    **dict.fromkeys(_words("fprintf printf putchar puts remove rename snprintf sprintf"), "stdio.h"),
}
"""The header that declares each of the standard library's better known functions."""
_OTHER_GLOBALS = _words("""
    main isnan isinf isfinite isnormal isgreater isgreaterequal isless islessequal islessgreater isunordered signbit
    fpclassify offsetof assert index rindex select random time signal read write open close ffs signgam conj creal cimag
    isalnum isalpha isascii isdigit islower isspace isupper tolower toupper alloca bcopy bzero getc putc scanf system
""") | _words("gamma j0 j1 jn y0 y1 yn drem finite significand scalb exp10 pow10 sincos roundeven", ("", "f", "l"))


def is_identifier(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None and name not in _KEYWORDS


def identifier(name: str, reserved: frozenset[str] = frozenset()) -> str:
    """For a variable. It is `name` itself wherever that is harmless."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", name)
    if not stem or stem[0].isdigit() or _RESERVED_STEMS.match(stem):
        stem = f"v{stem}" if stem.startswith("_") else f"v_{stem}"
    return f"{stem}_" if any(stem in words for words in (_KEYWORDS, _MACROS, _CALLED, reserved)) else stem


def global_identifier(name: str, reserved: frozenset[str] = frozenset()) -> str:
    """For a function, which must also differ from the standard library's."""
    stem = identifier(name, reserved)
    return f"{stem}_" if stem in HEADERS or stem in _OTHER_GLOBALS else stem


class Names(Identifiers):
    """The identifiers in one function. None of them is `reserved`."""

    def __init__(self, reserved: frozenset[str]) -> None:
        super().__init__()
        self._reserved, self._taken = reserved, set(reserved)

    def bind(self, thing: object, hint: str) -> str:
        return super().bind(thing, identifier(hint, self._reserved))
