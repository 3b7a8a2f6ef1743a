"""Race a 4-bit ONNX decoder against ONNX Runtime, token by token, and print a Markdown table.

The model is laid out as ONNX Runtime GenAI's builder does it. Each engine keeps past and present in one buffer.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from engine import serve
from racing import Engine, describe_processor, relative_error

BLOCK, PIECE, SPARE = 32, 128, 128
"""The weights that share a scale, the tokens of a prompt in each call, and the room left after the prompt."""
MOST_ERROR = 0.1
"""Each engine rounds activations to int8, so the least difference moves some by a whole step."""


class Builder:
    def __init__(self, folder: Path) -> None:
        import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
        from safetensors.numpy import load_file

        self.config, self.weights = (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "model.safetensors"),
        )
        self.nodes, self.initializers = [], []
        self.features = self.config["hidden_size"] // self.config["num_attention_heads"]

    def constant(self, array: np.ndarray) -> str:
        from onnx import numpy_helper

        self.initializers.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def node(self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: object) -> str:
        from onnx import helper

        (domain, _, op_type), count = operator.rpartition("."), len(self.nodes)
        outputs = outputs or [f"tensor{count}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, f"{op_type}{count}", domain=domain, **attributes))
        return outputs[0]

    def weight(self, name: str) -> np.ndarray:
        return self.weights[f"model.{name}.weight"].astype("float32")

    def quantized(self, *names: str) -> tuple[str, str, dict]:
        """Each block's extreme becomes -8, as in ONNX Runtime's symmetric quantiser."""
        matrix = np.concatenate(list(map(self.weight, names)))
        blocks = matrix.reshape(len(matrix), -1, BLOCK)
        scales = np.take_along_axis(blocks, abs(blocks).argmax(-1, keepdims=True), -1) / -8
        codes = np.clip(np.round(blocks / np.where(scales, scales, 1)) + 8, 0, 15).astype("uint8")
        sizes = dict(zip("NK", matrix.shape))
        return self.constant(codes[..., ::2] | codes[..., 1::2] << 4), self.constant(scales[..., 0]), sizes

    def linear(self, x: str, codes: str, scales: str, sizes: dict, outputs: list[str] | None = None) -> str:
        attributes = {"bits": 4, "block_size": BLOCK, "accuracy_level": 4, **sizes}
        return self.node("com.microsoft.MatMulNBits", x, codes, scales, outputs=outputs, **attributes)

    def norm(self, x: str, skip: str | None, name: str) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gamma, epsilon = self.constant(self.weight(name)), self.config["rms_norm_eps"]
        if skip is None:
            return self.node("SimplifiedLayerNormalization", x, gamma, epsilon=epsilon, axis=-1, stash_type=1), x
        outputs = [name, "", "", f"{name}.sum"]
        self.node("com.microsoft.SkipSimplifiedLayerNormalization", skip, x, gamma, outputs=outputs, epsilon=epsilon)
        return outputs[0], outputs[3]

    def layer(self, x: str, skip: str | None, number: int, shared: list[str]) -> tuple[str, str]:
        name, config = f"layers.{number}", self.config
        x, skip = self.norm(x, skip, f"{name}.input_layernorm")
        packed = self.linear(x, *self.quantized(*(f"{name}.self_attn.{each}_proj" for each in "qkv")))
        x = self.node(
            "com.microsoft.GroupQueryAttention",
            *(packed, "", "", f"past_key_values.{number}.key", f"past_key_values.{number}.value", *shared),
            outputs=[f"{name}.attention", f"present.{number}.key", f"present.{number}.value"],
            num_heads=config["num_attention_heads"],
            kv_num_heads=config["num_key_value_heads"],
            scale=self.features**-0.5,
            do_rotary=1,
        )
        x = self.linear(x, *self.quantized(f"{name}.self_attn.o_proj"))
        x, skip = self.norm(x, skip, f"{name}.post_attention_layernorm")
        gate, up = (self.linear(x, *self.quantized(f"{name}.mlp.{each}_proj")) for each in ("gate", "up"))
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.linear(gated, *self.quantized(f"{name}.mlp.down_proj")), skip

    def shared_by_attention(self) -> list[str]:
        """`seqlens_k`, `total_sequence_length`, and the cosines and sines."""
        from onnx import TensorProto

        one = self.constant(np.array([1]))
        lasts = self.node("Sub", self.node("ReduceSum", "attention_mask", one), one)
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.constant(np.array(1)))
        frequencies = self.config["rope_theta"] ** -(np.arange(0, self.features, 2) / self.features)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), frequencies)
        lengths = [self.node("Cast", x, to=TensorProto.INT32) for x in (lasts, total)]
        return [*lengths, *(self.constant(wave(angles).astype("float32")) for wave in (np.cos, np.sin))]

    def save(self, path: Path) -> None:
        import onnx
        from onnx import TensorProto, helper

        config, shared, (codes, scales, sizes) = self.config, self.shared_by_attention(), self.quantized("embed_tokens")
        table = self.node("Reshape", codes, self.constant(np.array([sizes["N"], sizes["K"] // 2])))
        x, skip = self.node("com.microsoft.GatherBlockQuantized", table, "input_ids", scales, block_size=BLOCK), None
        for number in range(config["num_hidden_layers"]):
            x, skip = self.layer(x, skip, number, shared)
        self.linear(self.norm(x, skip, "norm")[0], codes, scales, sizes, ["logits"])

        def caches(names: object, length: str) -> list:
            shape = "batch", config["num_key_value_heads"], length, self.features
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

        ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ("batch", "sequence"))
        mask = helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ("batch", "total"))
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ("batch", "sequence", sizes["N"]))
        inputs, outputs = (
            [ids, mask, *caches(state_of(config).values(), "past")],
            [logits, *caches(state_of(config), "total")],
        )
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, save_as_external_data=True)
        path.with_suffix(".json").write_text(json.dumps(config))


def state_of(config: dict) -> dict[str, str]:
    names = (f"{number}.{part}" for number in range(config["num_hidden_layers"]) for part in ("key", "value"))
    return {f"present.{name}": f"past_key_values.{name}" for name in names}


def treadle_decoder(path: Path, state: dict, buffers: dict, threads: int):
    import treadle

    start = time.perf_counter()
    model = treadle.compile(treadle.from_onnx(path, state=state), threads=threads)
    path.with_suffix(".seconds").write_text(str(time.perf_counter() - start))
    out = {present: buffers[past] for present, past in state.items()}
    return lambda feeds: model.run(feeds | buffers, out=out)["logits"]


def onnxruntime_decoder(path: Path, state: dict, buffers: dict, threads: int):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_output("logits")
    for present, past in state.items():
        binding.bind_ortvalue_input(past, shared := onnxruntime.OrtValue.ortvalue_from_numpy(buffers[past]))
        binding.bind_ortvalue_output(present, shared)

    def decode(feeds: dict) -> np.ndarray:
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return decode


def start(engine: str, model: str, length: str, threads: str):
    """Reads a prompt, and gives the function that decodes the token after it."""
    config, count = json.loads(Path(model).with_suffix(".json").read_text()), int(length)
    shape = 1, config["num_key_value_heads"], count + SPARE, config["hidden_size"] // config["num_attention_heads"]
    buffers = {name: np.zeros(shape, "float32") for name in state_of(config).values()}
    decoder = {"treadle": treadle_decoder, "onnxruntime": onnxruntime_decoder}[engine]
    decode = decoder(Path(model), state_of(config), buffers, int(threads))
    tokens = np.random.default_rng(0).integers(0, config["vocab_size"], (1, count + 1))

    def feeds(first: int, end: int) -> dict:
        return {"input_ids": tokens[:, first:end], "attention_mask": np.ones((1, end), "int64")}

    for first in range(0, count, PIECE):
        decode(feeds(first, min(first + PIECE, count)))
    last = feeds(count, count + 1)
    return lambda buffers=buffers: [decode(last)]  # ONNX Runtime does not keep them alive


def race(path: Path, length: int, options: argparse.Namespace) -> str:
    with ExitStack() as cleanup:
        scratch, command = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), [sys.executable, __file__]
        own, peer = engines = [
            Engine(name, [*command, "--serve", name, path, str(length), options.threads], scratch, cleanup)
            for name in ("treadle", "onnxruntime")
        ]
        error = relative_error(own.outputs(), peer.outputs())
        assert error < MOST_ERROR, f"the logits differ by {error}"
        for _ in range(options.rounds):
            for engine in engines:
                engine.take_turn(0.3)
        times, seconds = (own.milliseconds, peer.milliseconds), float(path.with_suffix(".seconds").read_text())
        cells = " | ".join(f"{figure:.2f}" for figure in (*times, times[0] / times[1]))
        return f"| {length:,} | {cells} | {error:.1e} | {seconds:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama with a tied embedding")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    from huggingface_hub import snapshot_download

    with tempfile.TemporaryDirectory() as scratch:
        folder = snapshot_download(options.model, allow_patterns=["config.json", "model.safetensors"])
        Builder(Path(folder)).save(path := Path(scratch) / "decoder.onnx")
        print(f"{describe_processor()}, {options.threads} threads.\n")
        print("| tokens before | Treadle ms | ONNX Runtime ms | to ONNX Runtime | error | compile s |")
        print("|--:|--:|--:|--:|--:|--:|")
        for length in options.lengths:
            print(race(path, length, options), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(lambda: start(*sys.argv[2:-1]), sys.argv[-1])
    else:
        main()
