"""The five benchmark networks as PyTorch exports them, with random weights and only two layers of a transformer."""

import sys
from pathlib import Path

import pytest

import treadle as td

pytestmark = pytest.mark.networks
sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))


@pytest.fixture(scope="module", params=["resnet50", "mobilenetv2", "minilm", "bert", "vit"])
def exported(request, tmp_path_factory):
    import models
    import networks

    feeds, path = models.feeds_for(request.param), tmp_path_factory.mktemp("networks") / "network.onnx"
    networks.export(request.param, feeds, path, networks.untrained)
    return path


@pytest.mark.parametrize("isa", ["AVX2", "AVX-512"])
def test_it_has_no_warnings_and_spreads_over_many_cores(exported, isa):
    import many_cores

    model = td.compile(exported, many_cores.TARGETS[isa])
    assert {kernel.name: kernel.warnings for kernel in model.kernels if kernel.warnings or not kernel.rule} == {}
    bounds = many_cores.bounds(model)
    assert bounds[32] >= 26 and bounds[64] >= 45
