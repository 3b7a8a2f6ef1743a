"""The benchmark models that PyTorch exports: each as a module that takes its feeds in order."""

import torch
import transformers
from torch import nn

CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
ENCODERS = {"bert": "google-bert/bert-base-uncased", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}


class Positional(nn.Module):
    """Passes the feeds by name, and gives the first `count` results."""

    def __init__(self, network, names, count=1, **options):
        super().__init__()
        self.network, self.names, self.count, self.options = network, names, count, options

    def forward(self, *tensors):
        return self.network(**dict(zip(self.names, tensors)), **self.options)[: self.count]


class CachedDecoder(nn.Module):
    """Takes each layer's past keys and values after the tokens, and gives the logits and then the longer cache."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, *tensors):
        tokens, *past = tensors
        cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
        logits = self.network(tokens, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class WhisperDecoder(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.decoder, self.head = network.model.decoder, network.proj_out

    def forward(self, *tensors):
        tokens, audio = tensors
        return self.head(self.decoder(tokens, encoder_hidden_states=audio, use_cache=False)[0])


class Tagger(nn.Module):
    def __init__(self, words=20000, width=256, tags=17):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(2 * width, tags)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0]).log_softmax(-1)


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256), classes=2):
        super().__init__()
        self.down = nn.ModuleList(map(self._convolutions, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(self._convolutions(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _convolutions(before, after):
        stages = [(nn.Conv2d(each, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()) for each in (before, after)]
        return nn.Sequential(*stages[0], *stages[1])

    def forward(self, image):
        levels = [self.down[0](image)]
        for down in self.down[1:]:
            levels.append(down(nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([levels.pop(), up(x)], 1))
        return self.head(x)


def _with_lively_filters(network):
    """With the libraries' own small filters, the activations would fade to nothing."""
    for weight in network.parameters():
        if weight.ndim == 4:
            nn.init.kaiming_normal_(weight)
    return network


def build(name: str, feeds: list[str]) -> nn.Module:
    torch.manual_seed(0)
    match name:
        case "resnet50" | "vit":
            return Positional(transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIERS[name]), feeds)
        case "bert" | "minilm":
            return Positional(transformers.AutoModel.from_pretrained(ENCODERS[name]), feeds)
        case "mobilenetv2":
            config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
            return Positional(_with_lively_filters(transformers.MobileNetV2ForImageClassification(config)), feeds)
        case "distilgpt2":
            return CachedDecoder(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
        case "whisper_encoder" | "whisper_decoder":
            whisper = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
            return Positional(whisper.model.encoder, feeds) if name == "whisper_encoder" else WhisperDecoder(whisper)
        case "detr":
            config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]))
            return Positional(transformers.DetrForObjectDetection(config), feeds, count=2)
        case "tagger":
            return Tagger()
        case "unet":
            return _with_lively_filters(UNet())
    raise ValueError(f"there is no network {name!r}")


def untrained(name: str, feeds: list[str]) -> nn.Module:
    """One of the five headline networks with nothing to download. A transformer has two of its layers."""
    torch.manual_seed(0)
    small = {"hidden_size": 384, "intermediate_size": 1536} if name == "minilm" else {}
    match name:
        case "resnet50":
            network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
        case "vit":
            network = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=2))
        case "bert" | "minilm":
            network = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **small))
        case _:
            return build(name, feeds)
    return Positional(network, feeds)


def export(name: str, feeds: dict, path, build=build) -> None:
    """The decoders, the tagger and the U-Net keep symbolic sizes."""
    module, examples = build(name, list(feeds)).eval(), tuple(map(torch.from_numpy, feeds.values()))
    options = {"input_names": list(feeds), "external_data": False, "verbose": False, "dynamo": True}
    if name == "distilgpt2":
        options["output_names"] = ["logits", *(feed.replace("past", "present") for feed in list(feeds)[1:])]
        options["dynamic_shapes"] = (({1: "length"}, *[{2: "past_length"}] * (len(feeds) - 1)),)
    elif name == "whisper_decoder":
        options["dynamic_shapes"] = (({1: "length"}, {}),)
    elif name in ("tagger", "unet"):  # the older exporter keeps an LSTM as one node at any length
        sizes = {0: "batch", 1: "length"} if name == "tagger" else {0: "batch", 2: "height", 3: "width"}
        options |= {"dynamo": False, "dynamic_axes": dict.fromkeys(feeds, sizes)}
    torch.onnx.export(module, examples, path, **options)
