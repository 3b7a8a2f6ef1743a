import numpy as np
import pytest
from support.language_models import EOS, VOCABULARY, tiny_vocabulary

from treadle.errors import InputError
from treadle.llm.generation import generate, generate_batch
from treadle.llm.text import Tokenizer

TOKENIZER = Tokenizer(tiny_vocabulary())


class Sequence:
    """Its logits are random, and depend on every token that it holds. It favours the tokens of `script` in turn."""

    def __init__(self, script=None, context=200):
        self.tokens, self.context, self.fed = (), context, []
        self.script = () if script is None else (*TOKENIZER.encode(script), EOS)

    def truncate(self, length):
        assert length <= len(self.tokens)
        self.tokens = self.tokens[:length]

    def feed(self, tokens):
        assert tokens and len(self.tokens) + len(tokens) <= self.context
        self.tokens += tuple(tokens)
        self.fed.append(len(tokens))
        logits = np.random.default_rng([len(self.tokens), *self.tokens]).standard_normal(VOCABULARY, dtype="float32")
        if self.script:
            logits[self.script[len(self.tokens)]] = 100
        return logits


def feed_all(sequences, tokens):
    return np.stack([sequence.feed(each) for sequence, each in zip(sequences, tokens, strict=True)])


def test_it_streams_until_a_stop_token():
    sequence = Sequence("12é34")
    pieces = generate(sequence, TOKENIZER, "12")
    assert sequence.fed == []
    assert (next(pieces), sequence.fed) == ("é", [2, 1])
    assert list(pieces) == ["3", "4"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_tokens": 0}, ""),
        ({"max_tokens": 3}, "112"),
        ({"max_tokens": 5}, "1123\ufffd"),
        ({"stop": "12"}, "1"),
        ({"stop": ["é", "23é"]}, "11"),
        ({"stop": "b"}, "1123é "),
        ({"stop": ["124", "b!"]}, "1123é b"),
        ({"stop": "123", "max_tokens": 3}, "112"),
    ],
)
def test_where_it_ends(options, text):
    assert "".join(generate(Sequence("01123é b"), TOKENIZER, "0", **options)) == text


def test_a_shared_prefix_is_not_fed_again():
    sequence = Sequence()
    for prompt, fed in [("12345", 5), ("12345", 1), ("1234567", 2), ("1299", 2), ("1", 1), ("77", 2)]:
        sequence.fed.clear()
        assert list(generate(sequence, TOKENIZER, prompt, 4)) == list(generate(Sequence(), TOKENIZER, prompt, 4))
        assert sequence.fed[0] == fed


def test_two_streams_may_take_turns_on_one_sequence():
    sequence = Sequence()
    alone = [list(generate(Sequence(), TOKENIZER, prompt, 12)) for prompt in ("12", "13")]
    together = list(zip(*(generate(sequence, TOKENIZER, prompt, 12) for prompt in ("12", "13"))))
    assert together == list(zip(*alone)) and len(together) > 3


def test_a_full_context_comes_after_the_text_and_leaves_the_sequence_usable():
    sequence, pieces = Sequence("0123456", context=4), []
    with pytest.raises(InputError, match="the context is full, at 4 tokens"):
        for piece in generate(sequence, TOKENIZER, "01", stop="45"):
            pieces.append(piece)
    assert pieces == ["2", "3", "4"]
    with pytest.raises(InputError, match="has 5 tokens, and the context holds 4"):
        generate(sequence, TOKENIZER, "99999")
    assert len(sequence.tokens) == 4
    assert "".join(generate(sequence, TOKENIZER, "01", 3)) == "234"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [-1, 1.5, None, True]),
        ("temperature", [-1, float("nan"), float("inf"), "1"]),
        ("seed", [-1, 0.5]),
        ("top_k", [0, 2.0]),
        ("top_p", [0, 1.1, float("nan")]),
        ("stop", ["", [1], 3]),
    ],
)
def test_a_bad_argument_raises_at_the_call(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            generate(Sequence(), TOKENIZER, "1", **{name: value})


def test_an_empty_prompt_is_refused():
    with pytest.raises(InputError, match="no tokens"):
        generate(Sequence(), TOKENIZER, "")


def test_a_batch_gives_what_each_prompt_gives_alone():
    prompts, scripts = ["1", [{"role": "user", "content": "a"}], "12"], [None, None, "123"]
    options = {"max_tokens": 10, "temperature": 0.8, "seed": 3, "top_k": 50, "top_p": 0.9}
    alone = ["".join(generate(Sequence(s), TOKENIZER, prompt, **options)) for s, prompt in zip(scripts, prompts)]
    assert generate_batch(feed_all, [Sequence(script) for script in scripts], TOKENIZER, prompts, **options) == alone
    assert len(set(alone)) == 3 and alone[2] == "3"


def test_a_batch_needs_a_list_and_a_sequence_for_each():
    assert generate_batch(feed_all, [], TOKENIZER, []) == []
    with pytest.raises(InputError, match="list of prompts"):
        generate_batch(feed_all, [Sequence()], TOKENIZER, "1")
    with pytest.raises(InputError, match="of its own"):
        generate_batch(feed_all, [Sequence()] * 2, TOKENIZER, ["1", "2"])
