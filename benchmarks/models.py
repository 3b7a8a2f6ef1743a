"""Fetch the benchmark models: each becomes NAME.onnx, with the inputs to time it on in NAME.npz.

Needs the `bench` extra, and Hugging Face. MobileNetV2, DETR, the tagger and the U-Net have random weights.
"""

import argparse
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np

CORE = ("resnet50", "mobilenetv2", "minilm", "bert", "vit")
NAMES = (
    *CORE, *(f"{name}_batch8" for name in CORE), "distilgpt2_token",
    "distilgpt2", "whisper_encoder", "whisper_decoder", "piper", "detr", "tagger", "unet",
    "minilm_int8", "resnet50_int8", "resnet50_int7", "mobilenetv2_int8",
    "minilm_fused", "minilm_fused_int8", "minilm_extended", "minilm_int8_extended", "resnet50_extended",
)  # fmt: skip
FOLDER = Path(__file__).parent / "models"
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
QUANTIZED = {"resnet50_int8": "resnet50", "resnet50_int7": "resnet50", "mobilenetv2_int8": "mobilenetv2"}
"""Made from these by ONNX Runtime's static quantiser. "int7" is int8 with its `reduce_range`."""
REWRITTEN = ("_fused", "_fused_int8", "_extended")
"""How the names end of the files that ONNX Runtime's tools have filled with its own operators."""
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
        np.savez(inputs, **feeds_for(name))
    return model


def feeds_for(name: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, dtype=np.float32)

    def tokens(count: int) -> np.ndarray:
        return rng.integers(1000, 20000, (1, count))

    if name.endswith("_batch8"):
        return {key: array.repeat(8, 0) for key, array in feeds_for(name.removesuffix("_batch8")).items()}
    if name.endswith(REWRITTEN):
        return feeds_for(name.partition("_")[0])
    match name:
        case "minilm" | "minilm_int8" | "bert":
            ids, mask = tokens(TOKENS), (np.arange(TOKENS) < TOKENS - PADDING).astype(np.int64)[None]
            feeds = {"input_ids": ids, "attention_mask": mask}
            return feeds if name == "bert" else feeds | {"token_type_ids": np.zeros_like(ids)}
        case "distilgpt2" | "distilgpt2_token":
            new, old = (16, 32) if name == "distilgpt2" else (1, TOKENS)
            past = {f"past.{layer}.{kind}": noise(1, 12, old, 64) for layer in range(6) for kind in ("key", "value")}
            return {"input_ids": tokens(new), **past}
        case "whisper_encoder":
            return {"input_features": noise(1, 80, 3000) / 2}
        case "whisper_decoder":
            return {"input_ids": tokens(32), "encoder_hidden_states": noise(1, 1500, 384)}
        case "piper":  # the scales are those of the noise, the speech's length, and the noise in its timing
            scales = np.array([0, 1, 0], np.float32)
            return {"input": rng.integers(1, 130, (1, 64)), "input_lengths": np.array([64]), "scales": scales}
        case "tagger":
            return {"input_ids": tokens(TOKENS)}
    return {"pixel_values": noise(1, 3, *{"detr": (480, 640), "unet": (256, 256)}.get(name, (224, 224)))}


def _write_model(name: str, path: Path) -> None:
    network = name.removesuffix("_batch8")
    if name == "distilgpt2_token":
        shutil.copyfile(fetch("distilgpt2", path.parent), path)
    elif network in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(*DOWNLOADS[network]), path)
    elif name in QUANTIZED:
        quantize_statically(fetch(QUANTIZED[name], path.parent), feeds_for(name), path, name.endswith("int7"))
    elif name.endswith(REWRITTEN):
        source, _, tool = name.rpartition("_")
        {"fused": _fuse, "int8": _quantize_dynamically, "extended": _save_session}[tool](
            fetch(source, path.parent), path
        )
    else:
        import networks

        networks.export(network, feeds_for(name), path)


def quantize_statically(source: Path, feeds: dict[str, np.ndarray], path: Path, reduce_range: bool) -> None:
    """In the QDQ format, with a scale for each channel, and the pair of types that ONNX Runtime is fastest with."""
    from onnxruntime.quantization import QuantType, quantize_static

    samples = iter([feeds])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(source, path, reader, per_channel=True, reduce_range=reduce_range, activation_type=QuantType.QUInt8)


def _fuse(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert").save_model_to_file(str(path))


def _quantize_dynamically(source: Path, path: Path) -> None:
    """ONNX's shape inference stops at ONNX Runtime's operators, so the quantiser is told the type after them."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def _save_session(source: Path, path: Path) -> None:
    """At the highest level whose result does not depend on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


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
