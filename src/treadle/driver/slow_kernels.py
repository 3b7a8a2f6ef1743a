"""Warning, once for a model, that much of its work is in kernels that will be slow."""

from treadle.driver.manifest import Manifest
from treadle.errors import PerformanceWarning, warn_caller

_LARGE_SHARE = 0.1


def warn_of_slow_kernels(manifest: Manifest) -> None:
    """A schedule that the user wrote or tuned is as they want it."""
    units = {kernel["name"]: manifest["units"][kernel["unit"]] for kernel in manifest["kernels"]}
    costs = {name: max(unit.get("cost", 0), 1) for name, unit in units.items()}
    slow = [name for name, unit in units.items() if unit.get("warnings") and unit["origin"] == "default"]
    if slow and (share := sum(map(costs.__getitem__, slow)) / sum(costs.values())) >= _LARGE_SHARE:
        worst = max(slow, key=costs.__getitem__)
        warn_caller(
            f"about {share:.0%} of the model's work is in kernels that may be slow. In {worst}, "
            f"{units[worst]['warnings'][0]}. Each kernel's `warnings` has the rest",
            PerformanceWarning,
        )
