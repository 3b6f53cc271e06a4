"""A new study's files: the template, or a bundled study's protocol with a copy of its plug-ins."""

from pathlib import Path

from groklab.errors import InputError
from groklab.files import check_folder, write_atomically
from groklab.plugins.shipped import OWN_PREFIX, editable_copies, uses_own_names
from groklab.studies.protocol.folder import Folder, bundled

_TEMPLATE = Path(__file__).with_name("template.toml")


def start_study(folder: Folder, source: str | None) -> None:
    """The locks are left behind, and no file is replaced."""
    text = (bundled(source).protocol_path if source else _TEMPLATE).read_bytes().decode()
    copies = {folder.path / name: code for name, code in editable_copies(text).items()}
    check_folder(folder.path)
    for path in filter(Path.exists, (folder.protocol_path, *copies)):
        raise InputError(f"{path} already exists. Choose another folder.")
    for path, content in (copies | {folder.protocol_path: text}).items():
        write_atomically(path, content)


def plugin_copies(folder: Folder) -> dict[Path, str]:
    """The folder's copies of shipped plug-ins that its protocol names, each as it was written."""
    copies = editable_copies(folder.protocol_path.read_text(encoding="utf-8"))
    return {path: code for name, code in copies.items() if (path := folder.path / name).is_file()}


def refuse_unused_edits(folder: Folder) -> None:
    """A lock is final, so it must not take the shipped code where the user means their own."""
    for path, original in plugin_copies(folder).items():
        is_edited = path.read_text(encoding="utf-8", errors="replace") != original
        if is_edited and not uses_own_names(folder.protocol_path.read_text(encoding="utf-8")):
            raise InputError(
                f"{path} is edited, but {folder.protocol_path} names only the plug-ins that ship "
                f"with groklab. Put {OWN_PREFIX} before each name that you changed, and pass "
                f"--plugin {path}. Or move the file away."
            )
