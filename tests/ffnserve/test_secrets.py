"""No key or password reaches a pickle or a message, and no output is opened to more people."""

import os
import pickle
import traceback

import numpy as np
import pytest

from ffnserve import AsyncClient, AuthenticationError, Client, FfnserveError
from ffnserve.files.journal import open_journal
from ffnserve.files.output import whole_or_nothing
from tests.support import free_port, hosted


def test_a_copy_reads_its_own_environment_unless_the_key_was_given(repository, monkeypatch):
    with hosted(repository / "block", api_key="sesame") as server:
        monkeypatch.setenv("FFNSERVE_API_KEY", "the sender's")
        monkeypatch.setenv("FFNSERVE_URL", server.url.replace("//", "//user:hunter2@"))
        from_variables, given = pickle.dumps(Client()), pickle.dumps(Client(api_key="sesame"))
        for pickled in (from_variables, pickle.dumps(AsyncClient())):
            assert b"sender" not in pickled and b"hunter2" not in pickled
        with pickle.loads(given) as client:
            assert client.models()
        with pickle.loads(from_variables) as client, pytest.raises(AuthenticationError):
            client.models()
        monkeypatch.setenv("FFNSERVE_API_KEY", "sesame")
        with pickle.loads(from_variables) as client:
            assert client.models()


@pytest.mark.parametrize(
    "url",
    [
        *("htp://user:{}@127.0.0.1", "http:/user:{}@127.0.0.1", "http//user:{}@127.0.0.1", "http://user:{}@"),
        *("http://user:{}", "http://user:{}/127.0.0.1", "http://user:{}@127.0.0.1:80x", "http://user:{}@[::1"),
        *("http://user:{}#x@127.0.0.1", "http://user:{}\u2100@127.0.0.1", "http://user:{}@127.0.0.1:PORT"),
        *("http://127.0.0.1:PORT/{}@127.0.0.1", "http://127.0.0.1:PORT?{}@127.0.0.1"),
    ],
)
def test_no_message_repeats_a_password(url):
    password = "hunter" + "2"
    with pytest.raises((ValueError, FfnserveError)) as caught:
        Client(url.format(password).replace("PORT", str(free_port())), retries=0).models()
    assert password not in "".join(traceback.format_exception(caught.value))
    assert isinstance(caught.value, ValueError) == ("@127.0.0.1:PORT" not in url)


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.mark.parametrize(("old", "mask", "new"), [(0o600, 0o022, 0o600), (0o666, 0o027, 0o640), (None, 0o022, 0o644)])
def test_an_output_is_no_wider_than_the_umask_or_the_file_that_it_replaces(tmp_path, umask, old, mask, new):
    out = tmp_path / "y.npy"
    if old:
        out.touch()
        out.chmod(old)
    umask(mask)
    with open_journal(out, {}, resume=False), whole_or_nothing(out) as file:
        np.save(file, np.ones(3))
        assert not [path for path in tmp_path.glob(".*") if path.stat().st_mode & 0o777 & ~new]
    assert out.stat().st_mode & 0o777 == new


def test_a_groups_rights_do_not_pass_to_another_group(tmp_path, umask, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (out := tmp_path / "y.npy").touch(0o640)
    monkeypatch.setattr(os, "fchown", refuse)
    with whole_or_nothing(out):
        pass
    assert out.stat().st_mode & 0o777 == 0o600
