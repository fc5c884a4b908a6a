from hypothesis import given
from hypothesis import strategies as st

from jaxserve_sharding.padding import HeadSplit, even_spans


@given(kv_heads=st.integers(1, 12), group=st.integers(1, 16), devices=st.integers(1, 40))
def test_every_query_head_is_on_one_device_beside_its_kv_head(kv_heads, group, devices):
    split = HeadSplit.best(kv_heads * group, kv_heads, devices)
    pairs = [pair for device in range(devices) for pair in split.spans(device)]
    placed = [(head, kv.start) for queries, kv in pairs for head in range(queries.start, queries.stop)]
    assert placed == [(head, head // group) for head in range(kv_heads * group)]
    assert split.local_kv_heads == -(-kv_heads // devices)  # No split can hold less KV on its fullest device.


def test_sixteen_devices_share_out_the_heads_of_llama_405b_with_no_padding():
    split = HeadSplit.best(128, 8, 16)
    assert (split.local_kv_heads, split.group) == (1, 8)


@given(total=st.integers(1, 3000), devices=st.integers(1, 40))
def test_padding_moves_no_token_id(total, devices):
    padded = []
    for span in even_spans(total, devices):
        padded += [*range(span.start, span.stop), *[None] * (span.size - (span.stop - span.start))]
    assert padded[:total] == list(range(total))
    assert set(padded[total:]) <= {None}
