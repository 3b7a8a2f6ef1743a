import json
from itertools import pairwise, product

import numpy as np
import pytest
import tokenizers
from gguf import TokenType
from support.language_models import BOS, EOS, TEMPLATE, plain_gguf, tiny_tokenizer

from treadle.errors import UnsupportedError
from treadle.llm.sources import Source
from treadle.llm.text import Tokenizer

TEXTS = ["", " a  cab\n\n\tI'll pay $12345.60, WON'T you?  ", "naïve 你好 👩‍🔬 ٣٤", "<|im_start|>a b<|im_end|>\r\n"]


def tokenizer_of(path, **changes):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(Source.of(plain_gguf(path / "m.gguf", metadata)).read().vocabulary)


@pytest.fixture
def sentencepiece(tmp_path):
    """Every piece of up to three of a few characters, with random scores."""
    pieces = ["".join(each) for size in (1, 2, 3) for each in product("▁abc", repeat=size)]
    scores = dict(zip(pieces, np.random.default_rng(0).permutation(len(pieces)).astype(float).tolist()))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(pieces)]
    lists = {"tokens": tokens, "token_type": list(map(int, kinds)), "scores": [scores.get(t, 0.0) for t in tokens]}
    return tokenizer_of(tmp_path, model="llama", add_bos_token=None, bos_token_id=1, **lists), tokens, scores


def test_byte_level_bpe_is_the_tokenizer_that_was_saved(tmp_path):
    tokenizer = tokenizer_of(tmp_path)
    assert [tokenizer.encode(text) for text in TEXTS] == [tiny_tokenizer().encode(text).ids for text in TEXTS]
    assert (tokenizer.vocabulary.chat_template, tokenizer.vocabulary.stop_tokens) == (TEMPLATE, (EOS,))
    assert tokenizer.vocabulary.special_tokens == {"bos_token": "<s>", "eos_token": "<|im_end|>"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "HE|'|S| myCar| 12345|$!/|\n"),
        ("default", "HE|'|S| myCar| |123|45|$!/|\n"),
        ("smollm", "HE|'|S| myCar| |1|2|3|4|5|$!/|\n"),
        ("llama-bpe", "HE|'S| myCar| |123|45|$!/\n"),
        ("qwen2", "HE|'S| myCar| |1|2|3|4|5|$!/\n"),
        ("tekken", "HE|'S| my|Car| |1|2|3|4|5|$!/\n"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_way(tmp_path, name, words):
    text, description = words.replace("|", ""), tokenizer_of(tmp_path, pre=name).vocabulary.tokenizer
    cuts = tokenizers.Tokenizer.from_str(description).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop] for _, (start, stop) in cuts] == words.split("|")


def test_bos_and_the_stop_tokens(tmp_path):
    tokenizer = tokenizer_of(tmp_path, add_bos_token=True, eos_token_id=5, eot_token_id=6, eom_token_id=7)
    assert tokenizer.encode("a") == tokenizer.encode("<s>a") == [BOS, *tiny_tokenizer().encode("a").ids]
    assert BOS not in tokenizer.encode([{"role": "user", "content": "a"}])
    assert tokenizer.vocabulary.stop_tokens == (EOS, 5, 6, 7)
    assert tokenizer_of(tmp_path, pre="llama-bpe", add_bos_token=None).encode("") == [BOS]


def test_sentencepiece_joins_the_best_pair_first(sentencepiece):
    tokenizer, tokens, scores = sentencepiece
    rng = np.random.default_rng(1)
    for _ in range(200):
        text = "".join(rng.choice(list(" abc"), 12))
        pieces = list(f" {text}".replace(" ", "▁"))
        while pairs := [(-scores[a + b], n) for n, (a, b) in enumerate(pairwise(pieces)) if a + b in scores]:
            n = min(pairs)[1]
            pieces[n : n + 2] = [pieces[n] + pieces[n + 1]]
        assert [tokens[n] for n in tokenizer.encode(text)] == ["<s>", *pieces], text


def test_sentencepiece_keeps_bytes_and_spaces_in_a_stream(sentencepiece):
    tokenizer, tokens, _ = sentencepiece
    assert [tokens[n] for n in tokenizer.encode("é")] == ["<s>", "▁", "<0xC3>", "<0xA9>"]
    for text in ("ab c é你  a", "  a"):
        fresh, later = tokenizer.stream(), tokenizer.stream(after=tokenizer.encode("a"))
        assert "".join(map(fresh.push, tokenizer.encode(text))) == tokenizer.decode(tokenizer.encode(text)) == text
        assert "".join(map(later.push, tokenizer.encode(text))) == f" {text}"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "bert"}, "'bert'"),
        ({"model": None}, r"does not give tokenizer\.ggml\.model"),
        ({"pre": "viking"}, "'viking'"),
        ({"merges": ["no such"]}, "lacks a token"),
        ({"eos_token_id": 999}, "eos_token_id"),
        ({"token_type": [1]}, "token_type"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_stops_only_text(tmp_path, changes, reason):
    tokenizer = tokenizer_of(tmp_path, **changes)
    for prompt in ("a", [{"role": "user", "content": "a"}]):
        with pytest.raises(UnsupportedError, match=f"tokens, but not text: .*{reason}"):
            tokenizer.encode(prompt)


@pytest.mark.networks
def test_smollm_agrees_with_transformers(tmp_path):
    """`AutoTokenizer` builds GPT-2's pre-tokenizer for it, in place of the one in its file, which cuts at digits."""
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = Source.of(oracle.name_or_path).read().vocabulary
    model = json.loads(folder.tokenizer)["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [
        int(TokenType.CONTROL if n in oracle.added_tokens_decoder else TokenType.NORMAL) for n in range(len(tokens))
    ]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    from_gguf = tokenizer_of(tmp_path, pre="smollm", tokens=tokens, token_type=kinds, merges=merges)
    for text in TEXTS:
        assert from_gguf.encode(text) == Tokenizer(folder).encode(text) == oracle.encode(text)
