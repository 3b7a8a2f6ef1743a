"""Write onnx-operators.md, from the importer's converters and the schemas of the installed `onnx`."""

import textwrap
from pathlib import Path

import onnx

from treadle.frontend.onnx.functions import NEWEST_OPSET, OLDEST_OPSET, has_standard_body
from treadle.frontend.onnx.microsoft.domain import DOMAIN
from treadle.frontend.onnx.node import CONVERTERS, extensions_in
from treadle.frontend.onnx.support import load_converters

PAGE = Path(__file__).with_name("onnx-operators.md")


def page() -> str:
    load_converters()
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    versions: dict[str, set[int]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "" and schema.since_version <= newest:
            versions.setdefault(schema.name, set()).add(max(schema.since_version, OLDEST_OPSET))
    ways = {
        name: "converted" if name in CONVERTERS else "expanded" if has_standard_body(name, newest) else "**no**"
        for name in sorted(versions)
    }
    rows = [f"| `{name}` | {', '.join(map(str, sorted(versions[name])))} | {way} |\n" for name, way in ways.items()]
    return f"""# ONNX operators

`python docs/onnx_operators.py` wrote this page, with onnx {onnx.__version__}.

Treadle imports {sum(way != "**no**" for way in ways.values())} of the {len(ways)} operators of the default domain, in \
opsets {OLDEST_OPSET} to {newest}. One that is *converted* has a
converter to Treadle's operators. One that is *expanded* is replaced by the nodes with which ONNX defines it. Both are
compiled. [Importing ONNX](onnx.md) has the limits.

| operator | opsets that define it anew | imported |
|---|---|---|
{"".join(rows)}
## `{DOMAIN}`

These are converted, [within limits](onnx.md#onnx-runtimes-operators).

{textwrap.fill(", ".join(f"`{name}`" for name in extensions_in(DOMAIN)), 120)}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
