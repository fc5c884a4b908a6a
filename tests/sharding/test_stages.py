from hypothesis import assume, given
from hypothesis import strategies as st

from jaxserve_sharding.stages import plan_stages


@given(st.integers(1, 130), st.sampled_from([1, 2, 4, 8]), st.integers(1, 12), st.sampled_from([1, 2, 4]))
def test_stages_share_out_every_layer_and_device_and_rank_0_has_the_last(layers, width, count, hosts):
    a_host, left_over = divmod(width * count, hosts)
    assume(count <= layers and not left_over and (width % a_host == 0 or a_host % width == 0))
    stages = plan_stages(layers, width, count, hosts)
    assert [layer for stage in stages for layer in stage.layers] == list(range(layers))
    assert sorted(device for stage in stages for device in stage.devices) == list(range(width * count))
    sizes = [len(stage.layers) for stage in stages]
    assert max(sizes) - min(sizes) <= 1 and sizes[-1] == min(sizes) and stages[-1].devices[0] == 0
    homes = [{device // a_host for device in stage.devices} for stage in stages]
    for index in range(count - 1):
        assert stages[index].sends_across == stages[index + 1].receives_across == (homes[index] != homes[index + 1])
