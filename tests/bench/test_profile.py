import pytest

from convweld.bench import profile, results


def test_each_launch_counts_once():
    names = ["conv_forward", "pointwise_normalized", "fold_data_gradient", "fold_gram", "sm90_xmma_wgrad", "Memset"]
    rows = profile.by_kind((name, 100.0 * 2**index) for index, name in enumerate(names))
    table = profile.table(results.report("profile", "", rows, batch=8))
    for line in "epilogues | 2 | 0.3", "included | 1 | 0.4", "products | 1 | 0.8", "passes | 1 | 1.6", "r | 1 | 3.2":
        assert line in table


@pytest.mark.gpu
def test_a_quick_run_sees_our_kernels():
    launches = {row["work"]: row["launches"] for row in profile.run("", quick=True)["rows"]}
    assert launches["The stem's norm and max-pool, both ways"] == 2 and 400 < sum(launches.values()) < 800
