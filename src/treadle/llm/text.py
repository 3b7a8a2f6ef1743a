"""Between text and tokens. The packages for it are loaded on first use, since a model may be fed tokens alone."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError, ModelError, UnsupportedError, require_extra
from treadle.llm.checkpoint import Vocabulary

if TYPE_CHECKING:
    from treadle.llm.chat_templates import ChatTemplate

Prompt = str | Sequence[Mapping[str, Any]]
"""Text to continue, or messages to answer."""

_REPLACEMENT = "\ufffd"


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def encode(self, prompt_or_messages: Prompt) -> list[int]:
        """Text gets a BOS token if the model wants one and it has none. A chat template writes its own."""
        if isinstance(prompt_or_messages, str):
            text, bos = prompt_or_messages, self.vocabulary.special_tokens.get("bos_token")
            is_complete = bool(bos and text.startswith(bos))
        else:
            messages = _as_messages(prompt_or_messages)
            text, is_complete = self._template.render(messages), True
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: it has {text[error.start]!a}") from None
        backend = self._backend
        try:
            return backend.encode(text, add_special_tokens=not is_complete).ids
        except Exception as error:  # the package raises nothing narrower
            raise ModelError(f"the model's tokenizer cannot encode the prompt: {error}") from None

    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens have no text, nor have those that only pad the model's vocabulary."""
        if not isinstance(tokens, Iterable):
            raise InputError(f"expected a list of tokens, not {tokens!r:.40}")
        tokens = list(tokens)
        for token in tokens:
            if not (isinstance(token, Integral) and 0 <= int(token) < 2**32):
                raise InputError(f"{token!r:.40} is not a token")
        return self._backend.decode(tokens, skip_special_tokens=True)

    def stream(self, after: Iterable[int] = ()) -> "TextStream":
        """For text that starts afresh, or that goes on `after` these tokens."""
        return TextStream(self, has_begun=self._decode_within(after) != "")

    def _decode_within(self, tokens: Iterable[int]) -> str:
        """SentencePiece drops the space before the first word, so these are decoded after a word."""
        word, length = self._any_word
        return self.decode([*word, *tokens])[length:]

    @cached_property
    def _any_word(self) -> tuple[list[int], int]:
        tokens = self._backend.encode("a", add_special_tokens=False).ids
        return tokens, len(self.decode(tokens))

    @cached_property
    def _backend(self) -> Any:
        tokenizers, description = require_extra("tokenizers", "llm", "a model's text"), self._description()
        try:
            backend = tokenizers.Tokenizer.from_str(description)
        except Exception as error:
            raise ModelError(f"the model's tokenizer is malformed: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _template(self) -> "ChatTemplate":
        if self.vocabulary.chat_template is None:
            self._description()  # without a tokenizer, the advice below would not work
            raise UnsupportedError("this model has no chat template, so it takes no messages; give it text to continue")
        require_extra("jinja2", "llm", "a chat template")
        from treadle.llm.chat_templates import ChatTemplate

        return ChatTemplate(self.vocabulary.chat_template, self.vocabulary.special_tokens)

    def _description(self) -> str:
        if self.vocabulary.tokenizer is None:
            raise UnsupportedError(f"this model can be fed tokens, but not text: {self.vocabulary.lack}")
        return self.vocabulary.tokenizer


class TextStream:
    """Decodes a token at a time. A token may end inside a character, so text waits until its last one is whole."""

    def __init__(self, tokenizer: Tokenizer, has_begun: bool) -> None:
        self._tokenizer, self._has_begun = tokenizer, has_begun
        self._waiting: list[int] = []

    def push(self, token: int) -> str:
        self._waiting.append(token)
        return "" if self._tokenizer._decode_within(self._waiting).endswith(_REPLACEMENT) else self.flush()

    def flush(self) -> str:
        """What waits, with U+FFFD for bytes that make no character."""
        tokens, self._waiting = self._waiting, []
        text = self._tokenizer._decode_within(tokens)
        if text and not self._has_begun:
            self._has_begun = True
            return self._tokenizer.decode(tokens)
        return text


def _as_messages(messages: Any) -> list[dict[str, Any]]:
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"a prompt is a string, or a list of messages such as {example}, not {messages!r:.80}")
    for message in messages:
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not (has_role and (isinstance(message.get("content"), str) or message.get("tool_calls"))):
            raise InputError(f"a message has a role and content, as in {example}, unlike {message!r:.80}")
    return [dict(message) for message in messages]
