"""Language models: `load` one, then `generate` text, or `feed` tokens to a `sequence`."""

from treadle.llm.loading import load
from treadle.llm.model import LanguageModel, Sequence

__all__ = ["LanguageModel", "Sequence", "load"]
