"""The parser of `inputshape`, and the limits on what it may ask for."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import patcher
from patcher.cli.settings import parse_settings
from patcher.sources.inputshape import DTYPES, InputShape, parse_shapes

seeded = settings(max_examples=500, deadline=None, derandomize=True, database=None)
IMAGE = InputShape((1, 3, 8, 8))
WIDE = str.maketrans({c: chr(ord(c) + 0xFEE0) for c in "[],=138"})


@pytest.mark.parametrize(
    "words",
    [
        *("[1,3,8,8]", "[1, 3, 8, 8]", "(1,3,8,8)", "1x3x8x8", "1,3,8,8", "[1 3 8 8]", "1*3*8*8"),
        *("'[1,3,8,8]'", '"[1,3,8,8]', "[1,3,8,8],", "[1,3,8,8,]", "[[1,3,8,8]]"),
        "[1,3,8,8]".translate(WIDE),
        "\u30101\u30013\u30018\u30018\u3011",
    ],
)
def test_spellings_of_one_shape(words):
    assert parse_settings(f"inputshape={words}".split()).inputshape == [IMAGE]


def test_dtypes_scalars_and_sizes_to_infer():
    assert parse_shapes("[2]float32,[]I64, [3] long;[?,-1,max_length]fp32") == [
        InputShape((2,), "float32"),
        InputShape((), "int64"),
        InputShape((3,), "int64"),
        InputShape((None, None, None), "float32"),
    ]


@pytest.mark.parametrize(("word", "is_on"), [("true", True), ("ON", True), ("0", False)])
def test_fp16_means_what_it_says(word, is_on):
    assert parse_settings([f"fp16={word}"]).fp16 is is_on


@seeded
@given(st.one_of(st.text(), st.text("[](),;x* ?-0123456789if.", max_size=24)))
def test_no_string_gives_a_traceback_or_loses_a_number(text):
    try:
        shapes = parse_shapes(text)
    except patcher.UsageError:
        return
    assert shapes
    if text.isascii():
        without_names = re.sub(
            r"-1|(?<=[\[(,\]) ])\s*[a-wyzA-WYZ_][\w.]*|(?<=\d)[if]\d+$", "", text
        )
        typed = [int(number) for number in re.findall(r"\d+", without_names)]
        assert typed == [size for shape in shapes for size in shape.sizes if size]


shapes = st.builds(
    InputShape,
    st.lists(st.none() | st.integers(1, 10**9), max_size=6).map(tuple),
    st.none() | st.sampled_from(sorted(set(DTYPES.values()))),
)


@seeded
@given(st.lists(shapes, min_size=1, max_size=4), st.sampled_from([",", ", ", " , "]))
def test_what_is_written_is_read_back(listed, comma):
    text = comma.join(
        f"[{comma.join(str(n or '?') for n in shape.sizes)}]{shape.dtype or ''}" for shape in listed
    )
    assert parse_shapes(text) == listed


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        ("[1,3,999999,999999]", "--max-elements"),
        (str([1] * 500), "--max-rank"),
        ("[1,0]", "positive"),
        ("[1,2.5]", "positive"),
    ],
)
def test_absurd_shapes_are_refused_before_the_model_is_read(shape, complaint, cli):
    assert complaint in cli("convert", "missing.pt", f"inputshape={shape}", status=2).stderr


def test_the_limits_can_be_raised(cli):
    words = "shapes", "torch.nn:ReLU", "inputshape=[1,1,1,1,1,1,1,20000,20000]"
    assert "free" in cli(*words, "--max-rank", 9, "--max-elements", 10**9).stdout
