import pytest

import jaxnn


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table[1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return jaxnn.read_table(path, **options)

    return read
