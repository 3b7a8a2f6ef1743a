import numpy as np
import pytest
from support.language_models import BOS, VOCABULARY, tiny_tokenizer, tiny_vocabulary

from treadle.errors import InputError, ModelError, UnsupportedError
from treadle.llm.sources import Source
from treadle.llm.text import Tokenizer

MESSAGES = [{"role": "user", "content": "<é> & 12"}, {"role": "assistant", "content": "b"}]
EVERY_FEATURE = """{{ bos_token }}
  {% for message in messages %}
    {% if loop.index > 1 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
  {% endfor %}
{% set found = namespace(dict(a=1), b=2) %}{% set found.a = 3 %}{{ found.a + found.b }}
{{ strftime_now("%%") }}{{ tools is none }}{{ add_generation_prompt }}"""


def test_messages_go_through_the_template():
    text = "<|im_start|>user\n<é> & 12<|im_end|>\n<|im_start|>assistant\n"
    assert Tokenizer(tiny_vocabulary()).encode(MESSAGES[:1]) == tiny_tokenizer().encode(text).ids


def test_a_tokenizer_that_would_truncate_does_not():
    backend = tiny_tokenizer()
    backend.enable_truncation(2)
    assert len(Tokenizer(tiny_vocabulary(tokenizer=backend.to_str())).encode("12345")) == 5


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, UnsupportedError, "no chat template"),
        ("{% for %}", ModelError, "malformed"),
        ("{{ raise_exception('roles must alternate') }}", InputError, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "SecurityError"),
        ("{{ raise_exception.__globals__.keys() }}", ModelError, "SecurityError"),
        ("{{ messages.clear() }}", ModelError, "SecurityError"),
        ("{{ dict.clear(messages[0]) }}", ModelError, "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", ModelError, "SecurityError"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", ModelError, "SecurityError"),
        ("{% include 'config.json' %}", ModelError, "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ModelError, "RecursionError"),
    ],
)
def test_a_template_that_fails_is_one_error(template, error, message):
    with pytest.raises(error, match=message):
        Tokenizer(tiny_vocabulary(chat_template=template)).encode(MESSAGES)


@pytest.mark.parametrize("prompt", [None, b"a", [], ["a"], MESSAGES[0], [{"role": "user"}], "\ud800"])
def test_what_is_no_prompt(prompt):
    with pytest.raises(InputError):
        Tokenizer(tiny_vocabulary()).encode(prompt)


def test_decoding():
    tokenizer = Tokenizer(tiny_vocabulary())
    assert tokenizer.decode(np.array([BOS, *tokenizer.encode("a é"), VOCABULARY])) == "a é"
    for tokens in ([-1], "a", 3):
        with pytest.raises(InputError, match="token"):
            tokenizer.decode(tokens)
    with pytest.raises(ModelError, match="tokenizer is malformed"):
        Tokenizer(tiny_vocabulary(tokenizer="{")).decode([1])


def test_a_stream_gives_whole_characters():
    tokenizer = Tokenizer(tiny_vocabulary())
    stream = tokenizer.stream()
    assert [stream.push(token) for token in tokenizer.encode("1é👍")] == ["1", "", "é", "", "", "", "👍"]


def test_a_stream_of_any_tokens_adds_up_to_their_text():
    tokenizer = Tokenizer(tiny_vocabulary())
    for tokens in np.random.default_rng(0).integers(VOCABULARY, size=(100, 20)).tolist():
        stream = tokenizer.stream()
        assert "".join(map(stream.push, tokens)) + stream.flush() == tiny_tokenizer().decode(tokens)


@pytest.mark.slow
def test_a_template_has_what_transformers_gives_it():
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer(), bos_token="<s>", chat_template=EVERY_FEATURE)
    expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(tiny_vocabulary(chat_template=EVERY_FEATURE)).encode(MESSAGES) == expected


@pytest.mark.networks
def test_smollms_chat_is_that_of_transformers():
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer(Source.of(oracle.name_or_path).read().vocabulary)
    for messages in (MESSAGES[:1], [{"role": "system", "content": "Be brief."}, *MESSAGES, MESSAGES[0]]):
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode(messages) == expected
        assert tokenizer.decode(expected) == oracle.decode(expected, skip_special_tokens=True)
