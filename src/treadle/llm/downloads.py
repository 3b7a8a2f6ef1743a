"""Fetching a model from the Hugging Face Hub into its usual cache."""

from pathlib import Path
from types import ModuleType

from treadle.errors import ModelError, TreadleError, require_extra
from treadle.llm.folder_layout import CONFIG, INDEX, TEXT_FILES, WEIGHTS, shard_names
from treadle.llm.hub_folders import read_config
from treadle.llm.source_files import SourceFile


def download(name: str) -> Path:
    """The folder of the latest revision or, where the Hub is out of reach, of the one in the cache."""
    hub = require_extra("huggingface_hub", "llm", f"downloading {name}")
    try:
        folder = Path(hub.hf_hub_download(name, CONFIG)).parent
        read_config(SourceFile(folder / CONFIG))  # so that a model is refused before its weights are fetched
        _complete(hub, name, folder)
    except TreadleError:
        raise
    except Exception as error:  # those of its HTTP client and its storage client have no other base in common
        reason = " ".join(str(error).split())
        raise ModelError(f"there is no file or folder {name}, and it cannot be downloaded: {reason}") from None
    return folder


def _complete(hub: ModuleType, name: str, folder: Path) -> None:
    """The folder is called after its revision, so all its files are of that one."""
    try:
        offered = set(hub.list_repo_files(name, revision=folder.name))
    except Exception:
        if (folder / WEIGHTS).exists() or (folder / INDEX).exists():
            return
        raise
    weights = WEIGHTS if WEIGHTS in offered else INDEX
    for file in (*TEXT_FILES, weights):
        if file in offered:
            hub.hf_hub_download(name, file, revision=folder.name)
    if weights == INDEX and INDEX in offered:
        for file in shard_names(SourceFile(folder / INDEX)):
            hub.hf_hub_download(name, file, revision=folder.name)
