"""Write the GGUF files that the race takes: a Llama from the Hub in float16, and then in each quantised type.

It needs llama.cpp's `llama-quantize` on the path.
"""

import argparse
import json
import subprocess
from pathlib import Path

import gguf

from treadle.llm.checkpoint import Config
from treadle.llm.sources import Source

FOLDER = Path(__file__).parents[1] / "models"


def open_writer(path: Path, config: Config) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "llama")
    counts = {
        "block_count": config.layers,
        "context_length": config.trained_context,
        "embedding_length": config.width,
        "feed_forward_length": config.hidden,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.groups,
    }
    for key, count in counts.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_rope_freq_base(config.frequencies[1] ** -len(config.frequencies))
    return writer


def write_float16(name: str, path: Path) -> None:
    """For a model whose tokenizer is SmolLM's."""
    checkpoint = Source.of(name).read()
    writer, vocabulary = open_writer(path, checkpoint.config), checkpoint.vocabulary
    tokenizer, features = json.loads(vocabulary.tokenizer), checkpoint.config.features
    tokens, added = sorted((numbers := tokenizer["model"]["vocab"]), key=numbers.get), tokenizer["added_tokens"]
    types = dict.fromkeys((token["content"] for token in added), gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(vocabulary.stop_tokens[0])
    writer.add_chat_template(vocabulary.chat_template)
    for key, weight in checkpoint.weights.items():
        array = weight.fetch().astype("float16" if len(weight.shape) == 2 else "float32")
        if key.endswith(("attn_q.weight", "attn_k.weight")):  # GGUF's Llama rotates neighbours
            array = array.reshape(-1, 2, features // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(key, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(size: str, kind: str, folder: Path = FOLDER) -> Path:
    """SmolLM2-Instruct of that size, made unless it is there."""
    name = f"SmolLM2-{size}-Instruct"
    if not (path := folder / f"{name}-{kind}.gguf").exists():
        folder.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind == "F16":
            write_float16(f"HuggingFaceTB/{name}", partial)
        else:
            command = ["llama-quantize", gguf_file(size, "F16", folder), partial, kind]
            subprocess.run(command, check=True, capture_output=True)
        partial.replace(path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["135M", "360M"])
    parser.add_argument("kinds", nargs="+", help="such as Q4_0")
    options = parser.parse_args()
    for each in options.kinds:
        print(gguf_file(options.size, each))
