import pytest
from scipy import stats

from trainer.base.errors import UsageError
from trainer.sweeps import space


def test_a_grid_keeps_commas_brackets_and_quotes_inside_a_value():
    axes = space.parse("devices=CPU:0,CPU:1 | CPU:0; model_args=h=(1,2),s='a|b;c'|h=3;")
    assert space.grid(axes) == [
        {"devices": devices, "model_args": arguments}
        for devices in ("CPU:0,CPU:1", "CPU:0")
        for arguments in ("h=(1,2),s='a|b;c'", "h=3")
    ]


def test_a_flag_can_be_tied_to_a_value():
    assert space.grid(space.parse("strategy=towers|replicated&reduce=ring; dataset=a&b|c"))[2] == {
        "strategy": "replicated",
        "reduce": "ring",
        "dataset": "a&b",
    }


@pytest.mark.parametrize(
    ("spelled", "distribution"),
    [("uniform(-2,6)", stats.uniform(-2, 8)), ("loguniform(1e-5,1)", stats.loguniform(1e-5, 1))],
)
def test_a_range_has_the_quantiles_of_its_distribution(spelled, distribution):
    (axis,) = space.parse(f"x={spelled}")
    for share in (0, 0.1, 0.37, 0.5, 0.9, 0.999999):
        assert float(axis.at(share)["x"]) == pytest.approx(distribution.ppf(share), rel=6e-3)
    drawn = [float(point["x"]) for point in space.draw([axis], 150, seed=1)]
    assert stats.kstest(drawn, distribution.cdf).pvalue > 0.01


def test_whole_ranges_hold_both_ends_and_narrow_ones_keep_their_digits():
    for kind in ("int", "logint"):
        drawn = space.draw(space.parse(f"x={kind}(1,4)"), 4, seed=0)
        assert sorted(point["x"] for point in drawn) == ["1", "2", "3", "4"]
    for kind in ("uniform", "loguniform"):
        drawn = space.draw(space.parse(f"x={kind}(0.999,0.9999)"), 30, seed=0)
        assert all(0.999 <= float(point["x"]) <= 0.9999 for point in drawn)


def test_draws_follow_from_their_seed():
    axes = space.parse("x=uniform(0,1); y=a|b")
    assert space.draw(axes, 5, seed=3) == space.draw(axes, 8, seed=3)[:5]
    assert space.draw(axes, 5, seed=3) != space.draw(axes, 5, seed=4)
    with pytest.raises(UsageError, match="only 2 different"):
        space.draw(axes[1:], 3, seed=0)


@pytest.mark.parametrize(
    ("spelled", "told"),
    [
        (";", "names no flag"),
        ("towers", "FLAG=VALUES"),
        ("towers=1,2", r"Put \| between"),
        ("towers=1|", "empty value"),
        ("towers=1|2; towers=3|4", "twice"),
        ("a=1|2&b=3; b=4|5", "sets b twice"),
        ("a=1|2&a=3", "twice"),
        ("x=uniform(0,1)", "--trials"),
        ("x=uniform(0,1)|3", "range among"),
        ("x=uniform(2,1)", "lower first"),
        ("x=uniform(0,inf)", "two numbers"),
        ("x=loguniform(0,1)", "above 0"),
        ("x=int(0.5,3)", "whole"),
        ("; ".join(f"x{n}=0|1" for n in range(30)), "1,073,741,824 points"),
    ],
)
def test_mistakes_are_told(spelled, told):
    with pytest.raises(UsageError, match=told):
        space.grid(space.parse(spelled))
