import numpy as np
import pytest

from treadle.errors import ModelError
from treadle.runtime.artifact import ArtifactWriter, map_artifacts


def read_artifact(path):
    with path.open("rb") as file:
        return map_artifacts(file, path.name)[0]


@pytest.fixture
def path(tmp_path):
    with open(tmp_path / "a.treadle", "w+b") as file:
        writer = ArtifactWriter(file)
        arrays = [np.array(7, np.int8), np.zeros((0, 3)), np.arange(3000, dtype=np.float32)]
        writer.finish({"offsets": list(map(writer.add_weight, arrays))}, [b"first", b"second"])
    return tmp_path / "a.treadle"


def test_what_is_written_is_read(path):
    artifact = read_artifact(path)
    (weights,) = artifact.weights
    assert artifact.objects == [b"first", b"second"] and artifact.manifest == {"offsets": [0, 64, 64]}
    assert weights.ctypes.data % 4096 == 0 and weights[0] == 7
    np.testing.assert_array_equal(np.frombuffer(weights, np.float32, 3000, 64), np.arange(3000))


def test_damage_anywhere_is_found(path):
    whole = path.read_bytes()
    versions = [whole[:size] for size in (0, 20, 4096, len(whole) - 1)] + [whole + b"x"]
    for position in (*range(72), *range(72, len(whole), 97), len(whole) - 1):
        versions.append(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
    for damaged in versions:
        path.write_bytes(damaged)
        with pytest.raises(ModelError):
            read_artifact(path)
