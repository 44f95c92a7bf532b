"""Models and data sets from a stand-in for the hub."""

import huggingface_hub
import pytest
import stand_in_hub

from harness.errors import InputError
from harness.models.hub import errors_named


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub.serving(tmp_path / "home") as running:
        yield running


def test_a_data_set_is_listed_and_its_faults_are_named(hub, tmp_path):
    commit = hub.add("owner/set", {"README.md": "", "data/train 1.txt": "text"}, kind="dataset")
    hub.add("owner/gated", {"a.txt": "text"}, kind="dataset", access="gated")
    listed = huggingface_hub.dataset_info("owner/set", files_metadata=True)
    assert listed.sha == commit
    assert {file.rfilename: file.size for file in listed.siblings} == {"README.md": 0, "data/train 1.txt": 4}
    tree = huggingface_hub.list_repo_tree("owner/set", repo_type="dataset")
    assert sorted(entry.path for entry in tree) == ["README.md", "data"]
    folder = huggingface_hub.snapshot_download("owner/set", repo_type="dataset", allow_patterns="data/*")
    assert (tmp_path / folder / "data/train 1.txt").read_text() == "text"
    assert hub.downloads == ["data/train 1.txt"]
    for name, message in {"owner/gated": "is gated", "owner/sett": "has no such data set"}.items():
        with pytest.raises(InputError, match=message), errors_named(name, "data set"):
            huggingface_hub.hf_hub_download(name, "a.txt", repo_type="dataset")
