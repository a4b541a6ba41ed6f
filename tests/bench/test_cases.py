import pytest

from pyzsl._bench import Case, Shape, plan
from pyzsl._bench.cases import SHAPES, parse_shape


@pytest.mark.parametrize("text", ["2,3,4,5", "2x3x4x5", "2 3 4 5", " 2, 3 X 4  5 "])
def test_sizes_take_commas_crosses_or_spaces(text):
    assert parse_shape(text) == (2, 3, 4, 5)


@pytest.mark.parametrize(
    "text", ["", "cubs", "2,3,4", "2,3,4,5,6", "2,-3,4,5", "2,,4,5", "1.5,2,3,4"]
)
def test_malformed_shape_is_refused(text):
    with pytest.raises(ValueError, match="B,C,hidden,D"):
        plan([text])


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"shapes": ["2,0,4,5"]}, "at least 1"),
        ({"shapes": ["9999,99999,9999,9999"]}, "too large to time.*operations"),
        ({"shapes": [f"{10**400},1,1,1"], "ops": ["topk"]}, "too large to time.*memory"),
        ({"shapes": ["1000000,1000000,1,1"]}, "too large to time.*memory"),
        ({"ops": ["norm"]}, "op must be one of.*'norm'"),
        ({"dtypes": ["int8"]}, "dtype must be one of.*'int8'"),
    ],
)
def test_impossible_choice_is_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        plan(**choices)


def test_own_shape_runs_every_op_once():
    assert [case.name for case in plan(["2,3,4,5", "2x3x4x5"])] == [
        "distance 2x3x4x5 float32",
        "distance 2x3x4x5 bfloat16",
        "loss 2x3x4x5 float32",
        "gate 2x3x4x5 float32",
        "topk 2x3 float32",
    ]


def test_named_op_runs_on_every_named_shape():
    assert [case.shape_name for case in plan(ops=["loss", "topk"])] == [*SHAPES, "256x100000"]


def test_loss_counts_three_products():
    shape = Shape(2, 3, 5, 7)
    assert [Case(op, shape).flops for op in ("distance", "loss", "topk")] == [420, 1260, 0]
