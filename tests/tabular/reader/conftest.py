"""The fixture that the tests of `read_table` share."""

import pytest

import jaxnn


@pytest.fixture
def read(tmp_path):
    """Returns a function that writes text or bytes to a file, and calls `read_table` on it."""

    def read(content, **options):
        path = tmp_path / "table[1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return jaxnn.read_table(path, **options)

    return read
