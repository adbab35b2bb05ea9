import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gigamil.data.identity import Identities
from gigamil.data.store import Store, file_name, writing


def test_a_file_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(OSError, match="full"), writing(tmp_path / "a") as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert list(tmp_path.iterdir()) == []


def test_keys_follow_inputs(tmp_path):
    store = Store(tmp_path)
    store.entry("scores", a=1, b=2).commit(answer=3)
    assert store.entry("scores", b=2, a=1).record() == {"answer": 3}
    assert not store.entry("scores", a=1, b=3).exists()


def test_a_copy_is_the_same_input_and_a_replacement_is_not(tmp_path, rng):
    first, copy = tmp_path / "a", tmp_path / "b"
    first.write_bytes(rng.bytes(6_000_000))
    shutil.copy(first, copy)
    identities, stat = Identities(tmp_path / "memory"), first.stat()
    before = identities.sampled([first])
    identities.save()
    first.write_bytes(first.read_bytes()[:-1] + b"!")
    os.utime(first, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    identities = Identities(tmp_path / "memory")
    assert identities.sampled([copy]) == before != identities.sampled([first])


@given(st.text(min_size=1, max_size=400) | st.sampled_from(["..", "../a", "a/b", "a_b"]))
def test_any_id_is_one_file_name(text):
    name = file_name(text)
    assert not {"/", "\\", "\0"} & set(name) and not name.startswith(".")
    assert 0 < len(name.encode()) <= 200
    assert name != file_name(text + "/")
