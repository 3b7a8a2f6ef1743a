"""`treadle chat`."""

import io
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator

from treadle.cli.flags import count, finite
from treadle.cli.terminal import printable
from treadle.errors import InputError

_ESCAPED = re.compile("[^\n\t\xa0\u200c\u200d\u202f\u3000]+")
"""All but the invisible characters that ordinary text needs: layout, fixed spaces, and the joiners."""


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a GGUF file, a Hugging Face folder, or a name on the Hub")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and exit (default: answer each line of stdin)")
    parser.add_argument("--temperature", type=_temperature, default=0.0, metavar="T", help="default: 0, the likeliest")
    parser.add_argument("--seed", type=_seed, metavar="N", help="makes sampling repeatable")
    parser.add_argument("--max-tokens", type=count, default=1024, metavar="N", help="of one answer (default: 1024)")
    parser.add_argument("--context", type=count, default=4096, metavar="N", help="in tokens (default: 4096)")
    parser.add_argument("--threads", type=count, metavar="N", help="default: the cores that this process may use")
    parser.add_argument("--quantize", choices=("int8", "int4"), help="what to store float weights as")


def chat(options: Namespace) -> None:
    """Talk with a language model."""
    from treadle import llm

    model = llm.load(options.model, context=options.context, threads=options.threads, quantize=options.quantize)

    def answer(history: list[dict[str, str]], turn: str) -> list[dict[str, str]]:
        messages = [*history, {"role": "user", "content": turn}]
        pieces = model.generate(
            messages, max_tokens=options.max_tokens, temperature=options.temperature, seed=options.seed
        )
        return [*messages, {"role": "assistant", "content": _print_as_it_comes(pieces)}]

    history = opening = [] if options.system is None else [{"role": "system", "content": options.system}]
    if options.prompt is not None:
        answer(opening, options.prompt)
        return
    for turn in _turns():
        try:
            history = answer(history, turn)
        except InputError as error:  # a conversation that has filled the context would fail at every later turn
            print("treadle:", printable(f"{error}. The conversation starts afresh."), file=sys.stderr)
            history = opening


def _turns() -> Iterator[str]:
    """The lines of stdin that are not blank."""
    if sys.stdin is None:
        return
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    marker = "> " if sys.stdin.isatty() else ""
    while True:
        print(marker, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        if line.strip():
            yield line.rstrip("\r\n")
    if marker:
        print(file=sys.stderr)


def _print_as_it_comes(pieces: Iterable[str]) -> str:
    text = ""
    try:
        for piece in pieces:
            text += piece
            print(_for_terminal(piece), end="", flush=True)
    except (InputError, KeyboardInterrupt):
        if text:  # so that the error starts a line
            print(flush=True)
        raise
    print(flush=True)
    return text


def _for_terminal(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return _ESCAPED.sub(lambda match: printable(match[0]), text).encode(encoding, "backslashreplace").decode(encoding)


def _temperature(text: str) -> float:
    if not finite(text) >= 0:
        raise ArgumentTypeError(f"{text!r} is not a number that is 0 or more")
    return float(text)


def _seed(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError(f"{text!r} is not a whole number that is 0 or more")
    return int(text)
