"""Chinese characters as sequences of components, from Andrew West's IDS.TXT (BabelStone)."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from pyzsl._io.parts import OPERANDS, Parts, symbols_of
from pyzsl._io.reading import file_context, read_list, some

Descriptions = dict[str, tuple[str, ...]]

# A component is common if so many seen characters have it. The others are taken apart.
COMMON = 100
_VARIANT, _UNREPRESENTABLE, _SUBTRACTION = "\u303e", "\uff1f", "\u31ef"
# Narrow forms that the file does not derive from their characters.
_RADICALS = {"釒": ("金",), "飠": ("食",)}


def read_descriptions(path: Path) -> Descriptions:
    """Of each character and numbered component, in its form of mainland China if it has several."""
    found = {}
    for line in read_list(path):
        if numbered := re.fullmatch(r"#\s+(\{\d+\})\s.*\s([\u2ff0-\u2fff]\S+)", line):
            found[numbered[1]] = numbered[2]
        elif forms := re.findall(r"\^(\S+?)\$(?:\((.*?)\))?", line * line.startswith("U+")):
            found[line.split()[1]] = min(forms, key=lambda form: "G" not in form[1])[0]
    return {name: symbols_of(text.replace(_VARIANT, "")) for name, text in found.items()}


def expanded(
    characters: Sequence[str], seen: Collection[str], descriptions: Mapping[str, tuple[str, ...]]
) -> Parts:
    """Each character's description, in which rare components have given way to their own."""
    opened: set[str] = set()

    def parts_of(name: str) -> tuple[str, ...]:
        """Empty for a component that is not described in terms of others."""
        own = _RADICALS.get(name) or descriptions.get(name, ())
        return () if own == (name,) or {_UNREPRESENTABLE, _SUBTRACTION} & {*own} else own

    @cache
    def components(name: str) -> frozenset[str]:
        if name in opened:
            raise ValueError(f"describes {name!r} in terms of itself")
        opened.add(name)
        inner = (components(part) for part in parts_of(name) if part not in OPERANDS)
        return frozenset([name]).union(*inner)

    inside = {name: components(name) for name in (*characters, *seen)}
    uses = Counter(component for name in seen for component in inside[name])

    @cache
    def expand(name: str) -> tuple[str, ...]:
        if uses[name] >= COMMON or not parts_of(name):
            return (name,)
        return tuple(symbol for part in parts_of(name) for symbol in expand(part))

    return tuple(map(expand, characters))


def parts_from(path: Path, characters: Sequence[str], seen: Collection[str]) -> Parts:
    with file_context(path):
        descriptions = read_descriptions(path)
        if absent := [name for name in characters if name not in descriptions]:
            raise ValueError(
                f"does not describe {some(absent)}; it must be BabelStone's IDS.TXT, with lines "
                "such as 'U+674F 杏 ^⿱木口$(G)'"
            )
        return expanded(characters, seen, descriptions)
