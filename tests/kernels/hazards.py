"""Finds, in Hopper's machine code, writes to registers that a matrix product may still read."""

import re


def overwritten_operands(sass):
    """The instructions that do so on some path. A product reads until it has been waited for."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^;]*);", sass)
    places = {int(address, 16): place for place, (address, _, _) in enumerate(lines)}
    # A state is a place, and the left operands of each group in flight. The last is still open.
    found, visited, states = set(), set(), [(0, (frozenset(),))]
    while states:
        place, groups = state = states.pop()
        if state in visited or place == len(lines):
            continue
        visited.add(state)
        _, guard, instruction = lines[place]
        if instruction.startswith("HGMMA"):
            if left := re.match(r"\S+ R\d+, R(\d+)", instruction):
                groups = (*groups[:-1], groups[-1].union(range(int(left[1]), int(left[1]) + 4)))
            if "gsb0" in instruction:
                groups = (*groups, frozenset())
        elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction):
            groups = groups[-int(wait[1], 16) - 1 :]
        elif (result := re.match(r"\S+ (?:P[\dT], )?R(\d+)", instruction)) and any(
            int(result[1]) in group for group in groups
        ):
            found.add(instruction.strip())
        jump = re.match(r"BRA\S* (.*)0x([0-9a-f]+)", instruction)
        if jump:
            states.append((places[int(jump[2], 16)], groups))
        if guard or not (instruction.startswith("EXIT") or (jump and not jump[1])):
            states.append((place + 1, groups))
    return sorted(found)
