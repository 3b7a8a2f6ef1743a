"""Adds the files of examples/ to the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

EXAMPLES = Path(__file__).parent.parent / "examples"


def on_files(files, config):
    """Each example becomes a page, since a link may not leave the site."""
    for path in sorted(EXAMPLES.glob("*.*")):
        content = f"# {path.name}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
        files.append(
            File.generated(config, f"examples/{path.name}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(examples/[^)]+)\)", r"](\1.md)", markdown)
