import pytest

from pyzsl.metrics.claims import Grammar

CAPTIONS = [
    "a small house with a red door",
    "this old house has white walls and a green roof",
    "a white house with red shutters and a small porch",
]
GRAMMAR = Grammar.of(own.split() for own in CAPTIONS)


def claims(sentence):
    return [" ".join(own) for own in GRAMMAR.claims(sentence.split())]


def test_qualities_are_learned_from_the_captions():
    assert GRAMMAR.qualities == {"small", "red", "old", "white", "green"}


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("a small house with a red door", ["small house", "red door"]),
        ("red and white shutters", ["red shutter", "white shutter"]),
        ("a green door and roof", ["green door", "green roof"]),
        ("a green door and a roof", ["green door"]),
        ("green door white roof", ["green door", "white roof"]),
        ("it has walls that are red and has an old roof", ["red wall", "old roof"]),
        ("the door is red and the roof is green", ["red door", "green roof"]),
        ("a house with green on its roof", ["green roof"]),
        ("this house is mostly white in color with a porch", ["white house"]),
        ("a house without a red door and with green walls", ["green wall"]),
        ("the door is not red", []),
        ("it doesn't have a red door and lacks white walls", []),
        ("it is red", []),
    ],
)
def test_a_quality_goes_to_its_thing(sentence, expected):
    assert claims(sentence) == expected


def test_a_claim_is_supported_in_any_wording_and_counts_once():
    captions = [["the", "doors", "are", "red"], ["a", "green", "wall", "and", "a", "white", "roof"]]
    sentence = "a red door and a green roof and a red door"
    assert GRAMMAR.supported(sentence.split(), captions) == [True, False]


@pytest.mark.parametrize("caption", ["ein kleines haus in einem alten garten", "het dak is groen"])
def test_another_language_has_no_claims(caption):
    grammar = Grammar.of([caption.split()])
    assert grammar.claims(caption.split()) == []
    assert not any(map(grammar.is_thing, caption.split()))
