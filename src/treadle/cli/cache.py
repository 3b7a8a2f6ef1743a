"""`treadle cache`."""

from argparse import ArgumentParser, Namespace
from datetime import datetime
from typing import Any

from treadle.cli.terminal import print_json, print_table
from treadle.driver.cache.folder import cache_folder, clear, entries, size_limit


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "task",
        nargs="?",
        choices=("info", "list", "clear"),
        default="info",
        help="say where it is and how full, list its entries too, or remove them (default: %(default)s)",
    )
    parser.add_argument("--clear", action="store_true", help="the same as clear")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def cache(options: Namespace) -> None:
    """Inspect or clear the compile cache."""
    limit, folder = size_limit(), cache_folder()
    removed = clear() if options.clear or options.task == "clear" else None
    found = entries()
    total = sum(entry.size for entry in found)
    listed = [
        (entry.path.name, entry.size, datetime.fromtimestamp(entry.used).isoformat(timespec="seconds"))
        for entry in (found if options.task == "list" else ())
    ]
    if options.json:
        summary: dict[str, Any] = {"folder": folder and str(folder), "entries": len(found), "bytes": total}
        summary["limit_bytes"] = limit
        if removed is not None:
            summary["removed_bytes"] = removed
        if options.task == "list":
            summary["files"] = [{"name": name, "bytes": size, "used": used} for name, size, used in listed]
        print_json(summary)
        return
    rows = [
        ("folder", str(folder or "none: there is no home, or others can write there; set TREADLE_CACHE_DIR")),
        ("entries", f"{len(found):,}"),
        ("size", _size(total)),
        ("limit", _size(limit)),
    ]
    print_table(rows if removed is None else [*rows, ("removed", _size(removed))])
    print_table([(name, _size(size), used) for name, size, used in listed])


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} bytes"
