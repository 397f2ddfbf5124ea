import pytest

from ffnserve.cluster.shards import divide
from ffnserve_ir.errors import LoadError
from tests.support import command


@pytest.mark.parametrize("count", [1, 2, 3, 7, 30])
def test_each_layer_has_one_shard_and_their_sizes_are_even(mixed, count):
    plan = divide(mixed, count)
    owners, smol = plan.owners["smol"], (mixed / "smol").resolve()
    assert list(owners) == [str(layer) for layer in range(30)]
    for number, shard in enumerate(plan.shards):
        assert sorted(shard.layers[smol]) == sorted(layer for layer in owners if owners[layer] == number)
    sizes = [shard.size for shard in plan.shards]
    assert sum(sizes) == pytest.approx(30 * 3 * 576 * 1536 * 2, rel=0.01)
    assert max(sizes) - min(sizes) < 1.01 * sum(sizes) / 30
    assert len({*plan.owners["amlp"].values()}) == 1
    assert plan.owners["alias"] == plan.owners["block"]
    assert plan.owners["broken"] == {}


def test_only_chosen_layers_are_divided(mixed):
    assert divide(mixed / "smol", 2, "4-5").owners == {"smol": {"4": 0, "5": 1}}


def test_what_cannot_be_divided_is_refused(mixed, tmp_path):
    with pytest.raises(LoadError, match="--shards is 2, but there are only 1 layers or whole gMLP stacks"):
        divide(mixed / "amlp", 2)
    for arguments, phrase in [
        ([tmp_path], "see ffnserve export"),
        ([mixed, "--shards", "0"], "--shards is '0'"),
        ([mixed, "--replicas", "3", "--max-replicas", "2"], "less than --replicas 3"),
    ]:
        result = command("cluster", *arguments)
        assert result.returncode
        assert phrase in result.stderr
        assert result.stderr.count("\n") == 1
