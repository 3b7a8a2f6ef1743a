import os

import psutil
import pytest
from support.systems import IS_WINE
from support.tuning_kernels import distances

import treadle as td
from treadle import tune

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.skipif(
    IS_WINE, reason="it is for another system: Dask waits for ever to calibrate Wine's clock"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path_factory.mktemp("dask")}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def test_a_worker_without_the_hardware_does_not_measure(cluster):
    database, task = tune.Database(), tune.Task(distances(), threads=256)
    with pytest.raises(td.TargetError, match="for 256 threads"):
        tune.tune_tasks([task], database, scheduler=cluster.scheduler_address, strategy="random")
    assert len(database) == 0


def test_a_search_survives_a_killed_worker(cluster):
    with distributed.Client(cluster, set_as_default=False) as client:
        measurer = min(client.run(os.getpid).items())[1]

    def kill_in_mid_round(progress):
        if progress.trials == 3:
            psutil.Process(measurer).kill()

    task, options = tune.Task(distances()), {"strategy": "random", "progress": kill_in_mid_round}
    database = tune.tune_tasks([task], max_trials_global=8, scheduler=cluster.scheduler_address, **options)
    assert [record.error for record in database.records(task)] == [None] * 8
    assert database.best(task).seconds > 0
