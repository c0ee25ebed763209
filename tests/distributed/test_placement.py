from kfac_gru.distributed._placement import assign

COSTS, LAYERS = [8, 7, 6, 5, 1, 1], "aabbcc"


def test_all_ranks_share_by_cost():
    assert assign("all", COSTS, LAYERS, 2) == [0, 1, 1, 0, 0, 1]


def test_a_layer_stays_on_one_rank():
    assert assign("layer", COSTS, LAYERS, 2) == [0, 0, 1, 1, 1, 1]
    assert assign("layer", COSTS, LAYERS, 1024) == [0, 0, 1, 1, 2, 2]


def test_the_root_takes_everything():
    assert assign("root", COSTS, LAYERS, 4) == [0] * 6
