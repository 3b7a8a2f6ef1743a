"""A GGUF file's own vocabulary, in the format of `tokenizer.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import ModelError, UnsupportedError
from treadle.llm.checkpoint import Vocabulary
from treadle.llm.gguf_headers import gguf
from treadle.llm.metadata import Metadata

Json = dict[str, Any]

SPACE = "\u2581"
"""SentencePiece's sign for a space."""
LONGEST_PIECE = 256
"""Finding the merges that make a piece takes the square of its length."""
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")
"""A file often names only one of a model's stop tokens, so these control tokens are known by their text."""

_SPECIAL_KINDS = (gguf.TokenType.CONTROL, gguf.TokenType.UNKNOWN)
_WHOLE_KINDS = {*_SPECIAL_KINDS, gguf.TokenType.USER_DEFINED}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


@dataclass(frozen=True)
class PreTokenizer:
    """How byte-level BPE cuts text into words. A file gives only its name."""

    patterns: tuple[str, ...]
    """Each cuts further what the one before has cut."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """Where the file does not say."""
    normalizer: str | None = None


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_GPT2 = "|".join((_CONTRACTIONS, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES))
_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _pattern(words: str, digits: str, after_signs: str = r"[\r\n]*") -> str:
    return "|".join((words, digits, _SIGNS + after_signs, r"\s*[\r\n]+", _SPACES))


_LLAMA3 = PreTokenizer((_pattern(_WORDS, r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)
_QWEN2 = PreTokenizer((_pattern(_WORDS, r"\p{N}"),), normalizer="NFC")
PRE_TOKENIZERS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": PreTokenizer((_pattern(_CASED_WORDS, r"\p{N}", r"[\r\n/]*"),), whole_words=True, adds_bos=True),
}


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    """A tokenizer that cannot be used does not stop the model, which can still be fed tokens."""
    prefix = "tokenizer.ggml."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    try:
        return _vocabulary(Metadata(values, metadata.path, prefix), metadata.text("tokenizer.chat_template", ""))
    except (ModelError, UnsupportedError) as error:
        return Vocabulary(None, None, {}, (), lack=str(error))


def _vocabulary(own: Metadata, template: str) -> Vocabulary:
    family = own.text("model")
    if family not in ("gpt2", "llama"):
        own.refuse("model", "the tokenizers are 'gpt2' (byte-level BPE) and 'llama' (SentencePiece)")
    tokens = own.list_of(str, "tokens")
    kinds = _for_each_token(own, int, "token_type", [gguf.TokenType.NORMAL.value] * len(tokens))
    ids = {token: n for n, token in enumerate(tokens)}
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if family == "llama" else {}
    roles = {
        role: own.count(f"{role}_token_id", defaults.get(role), least=0, most=len(tokens) - 1)
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding")
        if role in defaults or own.values.get(f"{role}_token_id", -1) not in (-1, 2**32 - 1)
    }
    if family == "llama":
        parts, adds_bos = _sentencepiece(own, tokens, kinds, ids, tokens[roles["unknown"]]), True
    else:
        if (name := own.text("pre", "default")) not in PRE_TOKENIZERS:
            own.refuse("pre", f"the pre-tokenizers are {', '.join(PRE_TOKENIZERS)}")
        parts, adds_bos = _byte_level(own, ids, PRE_TOKENIZERS[name]), PRE_TOKENIZERS[name].adds_bos
    added = {"bos": own.flag("add_bos_token", adds_bos), "eos": own.flag("add_eos_token", False)}
    parts["post_processor"] = _post_processor(tokens, {role: n for role, n in roles.items() if added.get(role)})
    parts["added_tokens"] = [
        _added_token(n, token, kinds[n] in _SPECIAL_KINDS) for token, n in ids.items() if kinds[n] in _WHOLE_KINDS
    ]
    stops = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    stops |= {ids[token] for token in TURN_ENDS if token in ids and kinds[ids[token]] == gguf.TokenType.CONTROL}
    return Vocabulary(
        tokenizer=json.dumps({"version": "1.0", **parts}, ensure_ascii=False, separators=(",", ":")),
        chat_template=template or None,
        special_tokens={name: tokens[roles[role]] for role, name in _TEMPLATE_NAMES.items() if role in roles},
        stop_tokens=tuple(sorted(stops)),
    )


def _for_each_token(own: Metadata, kind: type, key: str, default: list | None = None) -> list:
    if len(values := own.list_of(kind, key, default)) != len(own.values["tokens"]):
        own.reject(key, "as long as the list of tokens")
    return values


def _byte_level(own: Metadata, ids: Mapping[str, int], pre: PreTokenizer) -> Json:
    merges = [merge.partition(" ")[::2] for merge in own.list_of(str, "merges", [])]
    for left, right in merges:
        if not (left in ids and right in ids and left + right in ids):
            raise ModelError(f"{own.path} merges {left!r:.40} and {right!r:.40}, but lacks a token for that")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": pre.normalizer and {"type": pre.normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "ignore_merges": pre.whole_words, "vocab": ids, "merges": merges},
    }


def _sentencepiece(own: Metadata, tokens: list[str], kinds: list[int], ids: Mapping[str, int], unknown: str) -> Json:
    """It joins the two neighbours that make the piece of the highest score, which is BPE with merges in that order."""
    own.require_neutral({"remove_extra_whitespaces": (False,), "precompiled_charsmap": ([],)})
    scores = _for_each_token(own, float, "scores", [0.0] * len(tokens))
    pieces = [token for token, n in ids.items() if kinds[n] == gguf.TokenType.NORMAL]
    if max(map(len, pieces), default=0) > LONGEST_PIECE:
        raise UnsupportedError(f"{own.path} has a token of more than {LONGEST_PIECE} characters")
    # Among equal scores SentencePiece takes the leftmost pair, so a run of spaces grows from its start.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-scores[ids[piece]], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    normalizers: list[Json] = [_replace(" ", SPACE)]
    decoders: list[Json] = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.flag("add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "unk_token": unknown, "vocab": ids, "merges": merges},
    }


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _added_token(n: int, token: str, special: bool) -> Json:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": n, "content": token, "special": special, **plain}


def _post_processor(tokens: list[str], added: Mapping[str, int]) -> Json:
    """Puts "bos" before the text and "eos" after it, where they are in `added`."""
    marks = {role: [{"SpecialToken": {"id": role, "type_id": 0}}] for role in added}
    single = [*marks.get("bos", ()), {"Sequence": {"id": "A", "type_id": 0}}, *marks.get("eos", ())]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {role: {"id": role, "ids": [n], "tokens": [tokens[n]]} for role, n in added.items()},
    }
