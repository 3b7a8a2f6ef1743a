"""The public face of scheduling: every family of steps in one class."""

from treadle.scheduling.methods.caches import CacheMethods
from treadle.scheduling.methods.layouts import LayoutMethods
from treadle.scheduling.methods.lookups import LookupMethods
from treadle.scheduling.methods.loops import LoopMethods
from treadle.scheduling.methods.marks import MarkingMethods
from treadle.scheduling.methods.padding import PaddingMethods
from treadle.scheduling.methods.placement import PlacementMethods
from treadle.scheduling.methods.reductions import ReductionMethods
from treadle.scheduling.methods.reindexing import ReindexingMethods
from treadle.scheduling.methods.sampling import SamplingMethods
from treadle.scheduling.methods.storage import StorageMethods
from treadle.scheduling.methods.tensorization import TensorizationMethods


class Schedule(
    SamplingMethods,
    LookupMethods,
    LoopMethods,
    MarkingMethods,
    CacheMethods,
    PlacementMethods,
    ReductionMethods,
    LayoutMethods,
    TensorizationMethods,
    PaddingMethods,
    ReindexingMethods,
    StorageMethods,
):
    """Rewrites the functions of a module step by step. A step keeps the answer, or raises `ScheduleError`.

    A block can be given by its handle or by its name.
    """
