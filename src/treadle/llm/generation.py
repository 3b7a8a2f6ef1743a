"""Generating text, for one prompt or for several in step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from treadle.errors import InputError
from treadle.llm.sampling import Sampler, whole_number
from treadle.llm.text import Prompt, Tokenizer


class TokenSequence(Protocol):
    """What generation needs of a model's sequence."""

    @property
    def tokens(self) -> tuple[int, ...]: ...

    @property
    def context(self) -> int: ...

    def truncate(self, length: int) -> None: ...

    def feed(self, tokens: list[int]) -> np.ndarray: ...


S = TypeVar("S", bound=TokenSequence)


def generate(
    sequence: TokenSequence,
    tokenizer: Tokenizer,
    prompt_or_messages: Prompt,
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: int | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: str | Iterable[str] = (),
) -> Iterator[str]:
    """The text, as it comes, up to a stop token, a `stop` string or `max_tokens`.

    Only the tokens after those that `sequence` shares with the prompt are fed. If the context fills up, `InputError`
    comes after the text so far.
    """
    sampler = Sampler(temperature, seed, top_k, top_p)
    return _stream(_Answer(sequence, tokenizer, prompt_or_messages, max_tokens, sampler, _stop_strings(stop)))


def generate_batch(
    feed_all: Callable[[list[S], list[list[int]]], np.ndarray],
    sequences: Sequence[S],
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: int | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: str | Iterable[str] = (),
) -> list[str]:
    """For each prompt, the text that `generate` would give it alone. So each draws from the same `seed`."""
    if not isinstance(prompts, list | tuple):
        raise InputError(f"expected a list of prompts, not {prompts!r:.80}")
    if not len(prompts) == len(sequences) == len(set(map(id, sequences))):
        raise InputError(f"each of the {len(prompts)} prompts needs a sequence of its own")
    stops = _stop_strings(stop)
    answers = [
        _Answer(sequence, tokenizer, prompt, max_tokens, Sampler(temperature, seed, top_k, top_p), stops)
        for sequence, prompt in zip(sequences, prompts)
    ]
    texts = [""] * len(answers)
    while active := [n for n, answer in enumerate(answers) if not answer.is_finished]:
        logits = feed_all([sequences[n] for n in active], [answers[n].tokens_to_feed() for n in active])
        for n, row in zip(active, logits):
            texts[n] += answers[n].advance(row)
    return texts


def _stream(answer: "_Answer") -> Iterator[str]:
    while not answer.is_finished:
        if text := answer.advance(answer.sequence.feed(answer.tokens_to_feed())):
            yield text


class _Answer:
    """The state of one prompt's generation, which is fed by its caller."""

    def __init__(
        self,
        sequence: TokenSequence,
        tokenizer: Tokenizer,
        prompt: Prompt,
        max_tokens: int,
        sampler: Sampler,
        stops: tuple[str, ...],
    ) -> None:
        self.sequence, self._sampler = sequence, sampler
        self._tokens_left = whole_number("max_tokens", max_tokens, least=0)
        self._tokens = tuple(tokenizer.encode(prompt))
        if not self._tokens:
            raise InputError("the prompt has no tokens, and the model needs one to continue from")
        if len(self._tokens) > sequence.context:
            cure = "shorten it, or load the model with a larger context"
            raise InputError(
                f"the prompt has {len(self._tokens)} tokens, and the context holds {sequence.context}; {cure}"
            )
        self._stop_tokens = tokenizer.vocabulary.stop_tokens
        self._decoder = tokenizer.stream(after=self._tokens if isinstance(prompt, str) else ())
        self._filter = _StopFilter(stops)

    @property
    def is_finished(self) -> bool:
        return self._tokens_left == 0 or self._filter.has_stopped

    def tokens_to_feed(self) -> list[int]:
        """Cuts the sequence back to what it shares with this answer. Another may have used it since the last step."""
        if len(self._tokens) > self.sequence.context:
            cure = "ask for fewer, or load the model with a larger context"
            raise InputError(f"the context is full, at {self.sequence.context} tokens; {cure}")
        held, wanted = self.sequence.tokens, self._tokens[:-1]  # the last is always fed, for its logits
        if held == wanted:
            return [self._tokens[-1]]
        shared = next((n for n, (a, b) in enumerate(zip(held, wanted)) if a != b), min(len(held), len(wanted)))
        self.sequence.truncate(shared)
        return list(self._tokens[shared:])

    def advance(self, logits: np.ndarray) -> str:
        """Chooses a token, and gives the text that has become certain."""
        token, text = self._sampler.choose(logits), ""
        if token in self._stop_tokens:
            self._tokens_left = 0
        else:
            self._tokens, self._tokens_left = (*self._tokens, token), self._tokens_left - 1
            text = self._decoder.push(token)
        if self._tokens_left == 0 or len(self._tokens) > self.sequence.context:
            return self._filter.push(text + self._decoder.flush()) + self._filter.flush()
        return self._filter.push(text)


class _StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def push(self, text: str) -> str:
        text = self._held + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(starts)]
        cut = next((n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(f"stop must be a string that is not empty, or a list of them, not {stop!r:.80}")
    return stops
