"""Fetch the benchmark models: each becomes NAME.onnx, with the inputs to time it on in NAME.npz.

Needs the `bench` extra, and Hugging Face for all but MobileNetV2, whose weights are random.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

NAMES = ("resnet50", "mobilenetv2", "minilm", "bert", "vit")
FOLDER = Path(__file__).parent / "models"
CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
TOKENS, PADDING = 128, 9


def fetch(name: str, folder: Path = FOLDER) -> Path:
    """The path of the model. Files that are there already are kept."""
    model, inputs = folder / f"{name}.onnx", folder / f"{name}.npz"
    folder.mkdir(parents=True, exist_ok=True)
    if not model.exists():
        partial = folder / f"{name}.partial.onnx"  # so that an interrupted export is never taken for a model
        _write_model(name, partial)
        partial.replace(model)
    if not inputs.exists():
        np.savez(inputs, **_feeds(name))
    return model


def _feeds(name: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if name not in ("minilm", "bert"):
        return {"pixel_values": rng.standard_normal((1, 3, 224, 224), dtype=np.float32)}
    ids = rng.integers(1000, 20000, (1, TOKENS))
    feeds = {"input_ids": ids, "attention_mask": (np.arange(TOKENS) < TOKENS - PADDING).astype(np.int64)[None]}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if name == "minilm" else feeds


def _write_model(name: str, path: Path) -> None:
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return

    import torch

    feeds = _feeds(name)

    class Positional(torch.nn.Module):
        """Takes the feeds in order, and gives only the logits or the hidden states."""

        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            return self.network(**dict(zip(feeds, tensors)))[0]

    examples = tuple(map(torch.from_numpy, feeds.values()))
    module = Positional(_network(name)).eval()
    torch.onnx.export(module, examples, path, input_names=list(feeds), dynamo=True, external_data=False, verbose=False)


def _network(name: str):
    import torch
    import transformers

    if name in CLASSIFIERS:
        return transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIERS[name])
    if name == "bert":
        return transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    network = transformers.MobileNetV2ForImageClassification(config)
    for weight in network.parameters():
        if weight.ndim == 4:  # with the library's own small filters, the activations would fade to nothing
            torch.nn.init.kaiming_normal_(weight)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--models", type=Path, default=FOLDER, metavar="DIR", help="where the files go")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no model {unknown[0]!r}; the models are {', '.join(NAMES)}")
    for name in options.names or NAMES:
        print(fetch(name, options.models))


if __name__ == "__main__":
    main()
