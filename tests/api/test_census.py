import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.api import census
from wasmllm.api.errors import ApiError

TEXT = st.text('\\"[{,:é', max_size=6)
JSON = st.recursive(
    st.none() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12
)


def containers(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(containers, value.values() if isinstance(value, dict) else value))


@given(JSON, st.integers(1, 9))
def test_brackets_in_strings_do_not_count_wherever_the_pieces_end(value, piece):
    body = json.dumps([value]).encode()
    with mock.patch.multiple(census, _PIECE_BYTES=piece, MAX_CONTAINERS=containers([value])):
        census.check_values(body)
        with pytest.raises(ApiError):
            census.check_values(b"[%b]" % body)


def test_a_million_token_ids_pass_and_two_million_do_not():
    census.check_values(b"[%b0]" % (b"0," * 1_000_000))
    with pytest.raises(ApiError):
        census.check_values(b"[%b0]" % (b"0," * 2_000_000))
