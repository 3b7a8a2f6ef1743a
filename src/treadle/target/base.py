"""The target that is a CPU, on which the others build. It is known by its flags: virtual machines misreport names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar

from treadle import dtype as dt
from treadle.errors import TargetError
from treadle.platform import linux
from treadle.target.costs import Costs
from treadle.target.devices import DEVICES, Device, require_device_name
from treadle.target.x86 import FEATURES, host_features, implied

_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "popcnt")
_LEVELS = {"sse2": ("sse2",), "avx2": _AVX2, "avx512": (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512vl")}
_NEON = frozenset({"neon"})
"""The features of aarch64, which Treadle compiles for but does not run on."""
_USUAL_L2_BYTES = 512 << 10
_LONGEST_TEXT = 10_000
_NUMBERS = ("vector_bits", "vector_registers", "l2_bytes")
_SETTINGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_KINDS = {
    "cpu": ("base", "Target"),
    "c": ("c", "CTarget"),
    "cuda": ("gpu", "GPUTarget"),
    "opencl": ("gpu", "GPUTarget"),
}


@dataclass(frozen=True, init=False, repr=False)
class Target:
    """The device to compile for: `Target("cpu")`, `Target("cpu --isa=avx2")` or `Target("cpu", isa="avx2")`.

    `isa` is a level of the instruction set, and the host's flags are the default. `features` then adds and removes
    flags, as in "+avxvnni,-fma". The three numbers, which schedules choose their tiles by, can each be overridden.
    `--isa=neon` cross-compiles for aarch64, which `Model.export_library` then takes there.
    Each field of `costs` is an option too, as in `--most-cores=128`.
    `--fast-products=0` keeps every convolution a direct sum, with no Winograd.
    """

    kind: str
    triple: str
    features: frozenset[str]
    vector_bits: int
    vector_registers: int
    l2_bytes: int
    device: str | None
    """The name that schedules are registered under."""
    fast_products: bool
    costs: Costs
    _described: Device | None = field(default=None, compare=False, kw_only=True)

    _COSTS: ClassVar[type[Costs]] = Costs
    _OPTIONS: ClassVar[tuple[str, ...]] = ("isa", "features", *_NUMBERS, "device", "fast_products")

    def __new__(cls, text: str = "cpu", **options: Any) -> Target:
        module, name = _KINDS[_parse(text)[0]]
        return object.__new__(getattr(import_module(f"treadle.target.{module}"), name))

    def __reduce__(self) -> tuple[type[Target], tuple[str]]:
        return Target, (str(self),)

    def __init__(self, text: str = "cpu", **options: Any) -> None:
        linux.require_platform()
        kind, written = _parse(text)
        options = written | {name: value for name, value in options.items() if value is not None}
        known = (*self._OPTIONS, *self._COSTS.names())
        for name in options:
            if name not in known:
                raise TargetError(f"a target has no option {name!r}; its options are {', '.join(known)}")
        for name, value in self._fields(kind, options).items():
            object.__setattr__(self, name, value)

    def _fields(self, kind: str, options: dict[str, Any]) -> dict[str, Any]:
        if (device := options.get("device")) is not None:
            require_device_name(device)
        features = _choose_features(options.get("isa"), options.get("features", ()))
        is_arm = features == _NEON
        fields = {
            "kind": kind,
            "triple": f"{'aarch64' if is_arm else 'x86_64'}-unknown-linux-gnu",
            "features": features,
            "vector_bits": 512 if "avx512f" in features else 256 if "avx" in features else 128,
            "vector_registers": 32 if is_arm or "avx512f" in features else 16,
            "l2_bytes": _USUAL_L2_BYTES if is_arm else linux.second_level_bytes() or _USUAL_L2_BYTES,
            "device": device,
            "fast_products": switch("fast-products", options.get("fast_products", True)),
            "costs": self._COSTS.from_options(options),
        }
        fields |= {name: positive(name, options[name]) for name in _NUMBERS if name in options}
        if fields["vector_bits"] not in (64, 128, 256, 512, 1024):
            raise TargetError(f"vector_bits must be a power of two from 64 to 1024, not {fields['vector_bits']}")
        return fields

    @property
    def architecture(self) -> str:
        """Either "x86_64" or "aarch64"."""
        return self.triple.partition("-")[0]

    @property
    def description(self) -> Device:
        """What the user has said of its device."""
        return self._described or DEVICES.get(self.device) or Device(self.device or self.kind)

    def with_device(self, device: Device) -> Target:
        if self.device not in (None, device.name):
            raise TargetError(f"the target names the device {self.device!r}, but the one given is {device.name!r}")
        target = Target(str(self), device=device.name)
        object.__setattr__(target, "_described", device)
        return target

    def lanes(self, dtype: str) -> int:
        """How many elements fill a vector."""
        return self.vector_bits // dt.BITS[dtype]

    def require_runnable(self) -> None:
        """Refuses a target whose code this machine cannot run."""
        if self.architecture != "x86_64":
            raise TargetError(
                f"this code was compiled for {self.architecture}, so it cannot run here; "
                'take it there with export_library, or compile with target="cpu"'
            )
        if missing := self.features - host_features():
            raise TargetError(
                f"this code was compiled for {', '.join(sorted(missing))}, which this CPU lacks; "
                'compile with target="cpu" to run it here'
            )

    def __str__(self) -> str:
        """Text that gives an equal target on any host."""
        numbers = " ".join(f"--{name.replace('_', '-')}={getattr(self, name)}" for name in _NUMBERS)
        device = "" if self.device is None else f" --device={self.device}"
        plain = "" if self.fast_products else " --fast-products=0"
        isa = "neon" if self.features == _NEON else f"sse2 --features={','.join(sorted(self.features))}"
        return f"{self.kind} --isa={isa} {numbers}{device}{plain}{self.costs}"

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"


def as_target(target: Target | str) -> Target:
    return target if isinstance(target, Target) else Target(target)


def _parse(text: str) -> tuple[str, dict[str, Any]]:
    if not isinstance(text, str) or not text.split():
        raise TargetError(f'a target is a Target or text such as "cpu --isa=avx2", not {text!r}')
    if len(text) > _LONGEST_TEXT:
        raise TargetError(f"a target's text has {len(text):,} characters, and the limit is {_LONGEST_TEXT:,}")
    kind, *words = text.split()
    if kind not in _KINDS:
        raise TargetError(f"target {kind!r} is unknown; the kinds are {', '.join(_KINDS)}")
    options = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not name.startswith("--") or not equals:
            raise TargetError(f"cannot read {word!r} in target {text!r}; an option looks like --isa=avx2")
        options[name[2:].replace("-", "_")] = value
    return kind, options


def _choose_features(isa: Any, changes: Any) -> frozenset[str]:
    if isa == "neon":
        if changes != ():
            raise TargetError(f"neon has no features to add or remove, so leave out {changes!r}")
        return _NEON
    if isa is not None and isa not in tuple(_LEVELS):
        raise TargetError(f"there is no isa {isa!r}; the levels are {', '.join(_LEVELS)}, and for aarch64 neon")
    features = set(host_features()) if isa is None else set().union(*map(implied, _LEVELS[isa]))
    if not isinstance(changes, Iterable):
        raise TargetError(f'features are flags to add or remove, such as "+avxvnni,-fma", not {changes!r}')
    for change in changes.split(",") if isinstance(changes, str) else map(str, changes):
        name = change[1:] if change.startswith(("+", "-")) else change
        if name not in FEATURES:
            raise TargetError(f"there is no feature {name!r}; the features are {', '.join(sorted(FEATURES))}")
        if not change.startswith("-"):
            features |= implied(name)
        elif name == "sse2":
            raise TargetError("sse2 is part of x86-64, and cannot be removed")
        else:
            features = {feature for feature in features if name not in implied(feature)}
    return frozenset(features)


def switch(name: str, value: Any) -> bool:
    if str(value).lower() not in _SETTINGS:
        raise TargetError(f"{name} is on or off, as in --{name}=1, not {value!r}")
    return _SETTINGS[str(value).lower()]


def positive(name: str, value: Any) -> int:
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) > 0):
        raise TargetError(f"{name} must be a positive whole number, not {value!r}")
    return int(text)
