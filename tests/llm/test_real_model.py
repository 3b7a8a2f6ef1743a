"""SmolLM2, from the Hub."""

import numpy as np
import pytest

from treadle import llm

pytestmark = pytest.mark.networks
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_it_gives_the_logits_of_transformers():
    import torch
    import transformers

    model, peer = llm.load(NAME), transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokens = model.tokenizer.encode(QUESTION * 12)
    with torch.no_grad():
        expected = peer(torch.tensor([tokens])).logits[0].numpy()
    sequence = model.sequence()
    np.testing.assert_allclose([sequence.feed(tokens[:-1]), sequence.feed(tokens[-1:])], expected[-2:], atol=2e-3)


def test_it_answers_in_four_bits():
    assert "Paris" in "".join(llm.load(NAME, quantize="int4").generate(QUESTION, max_tokens=20))
