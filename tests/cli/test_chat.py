import io
import sys

import pytest
from support.language_models import save_gguf, tiny_model

from treadle import llm
from treadle.cli import main
from treadle.errors import InputError


@pytest.fixture
def chat(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        return main(["chat", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def parrot(monkeypatch):
    """A model that repeats the last turn. Gives the options that it was loaded with, and then each call's."""
    calls = []

    class Parrot:
        def __init__(self, source, **options):
            calls.append((source, options))

        def generate(self, messages, **options):
            calls.append(([message["content"] for message in messages], options))
            yield from messages[-1]["content"]
            if messages[-1]["content"] == "long":
                raise InputError("the context is full")

    monkeypatch.setattr(llm, "load", Parrot, raising=False)
    return calls


def test_the_flags_reach_the_model(chat, parrot):
    flags = "--system s --prompt hi --temperature 0.5 --seed 0 --max-tokens 9 --context 64 --threads 1 --quantize int4"
    assert chat("a/b", *flags.split(), stdin=b"unread\n") == (0, "hi\n", "")
    assert parrot == [
        ("a/b", {"context": 64, "threads": 1, "quantize": "int4"}),
        (["s", "hi"], {"max_tokens": 9, "temperature": 0.5, "seed": 0}),
    ]


def test_a_full_context_starts_the_conversation_afresh(chat, parrot):
    status, out, err = chat("m", "--system", "s", stdin=b"a\r\n\nlong\nb\xff")
    assert (status, out) == (0, "a\nlong\nb\ufffd\n")
    assert err == "treadle: the context is full. The conversation starts afresh.\n"
    assert [messages for messages, _ in parrot[1:]] == [["s", "a"], ["s", "a", "a", "long"], ["s", "b\ufffd"]]
    assert chat("m", "--prompt", "long") == (1, "long\n", "treadle: the context is full\n")


def test_an_answer_cannot_drive_the_terminal(chat, parrot):
    _, out, _ = chat("m", "--prompt", "\x1b[2J\r\x9b\u202e\n\té👩\u200d🔬")
    assert out == "\\x1b[2J\\r\\x9b\\u202e\n\té👩\u200d🔬\n"


@pytest.mark.parametrize("flag", ["--temperature=nan", "--seed=-1", "--max-tokens=0", "--quantize=int3", "--json"])
def test_a_bad_flag_is_refused_before_the_model_is_loaded(chat, parrot, flag):
    status, out, err = chat("m", flag)
    assert (status, out, err.count("\n"), parrot) == (2, "", 1, [])


@pytest.mark.slow
def test_a_chat_with_a_compiled_model(chat, tmp_path):
    path = save_gguf(tiny_model("llama"), tmp_path / "m.gguf")
    arguments = (path, "--context", 64, "--max-tokens", 8, "--temperature", 1, "--seed", 0)
    status, answer, err = chat(*arguments, "--prompt", "hi")
    assert (status, err) == (0, "") and answer.strip()
    status, out, err = chat(*arguments, stdin=b"hi\n" + b"1" * 64 + b"\nhi\n")
    assert (status, out) == (0, answer * 2)
    assert err.startswith("treadle: the prompt has") and err.count("\n") == 1
