import pytest

from isotrope import InputError
from isotrope.jobs import JobFolder
from isotrope.storage import replacing, write_json


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(InputError, match="No space"), replacing(path) as partial:
        partial.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_two_commands_cannot_share_a_folder(tmp_path):
    first, second = (JobFolder(tmp_path, "job.json", {}) for _ in range(2))
    with first.claimed(), pytest.raises(InputError, match="another command"), second.claimed():
        pass


def test_a_newer_format_is_refused(tmp_path):
    write_json(tmp_path / "job.json", {"format_version": 99, "settings": {}})
    with pytest.raises(InputError, match="newer"):
        JobFolder(tmp_path, "job.json", {})
