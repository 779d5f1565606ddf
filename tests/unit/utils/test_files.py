from pathlib import Path

import pytest

from edgequant import EdgequantError
from edgequant.utils.files import write_files


def test_a_symbolic_link_is_followed_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to("target")
    write_files({link: b"new"})
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_failure_on_the_last_file_restores_the_others(tmp_path, monkeypatch):
    existing, new, failing = (tmp_path / name for name in ("existing", "new", "failing"))
    existing.write_bytes(b"old")
    replace = Path.replace

    def replace_or_fail(source, destination):
        if destination.name == "failing":
            raise OSError(28, "No space left on device")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(EdgequantError, match="failing': No space left"):
        write_files(dict.fromkeys((existing, new, failing), b"new"))
    assert list(tmp_path.iterdir()) == [existing]
    assert existing.read_bytes() == b"old"


def test_two_paths_of_one_new_file_are_refused(tmp_path):
    (tmp_path / "link").symlink_to("file")
    with pytest.raises(EdgequantError, match="same file"):
        write_files({tmp_path / "file": b"a", tmp_path / "link": b"b"})
