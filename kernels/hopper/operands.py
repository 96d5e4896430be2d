"""A change to the PTX that lets two products share an operand in registers.

Triton 3.9 copies such an operand for each product, and its ptxas keeps both copies, spills, and serialises the
products. Earlier releases make no copies, and their PTX stays as it is.
"""

import re

_COPY = re.compile(r"\s*mov\.b32 (%r\d+), (%r\d+);")
_PRODUCT = re.compile(r"\s*wgmma\.mma_async\S+ \{[^}]*\}, \{([^}]*)\}")


def share_operands(ptx: str) -> str:
    lines, sources = ptx.split("\n"), {}
    in_flight: dict[tuple[str, ...], str] = {}  # operands, by the registers that they were copied from
    for number, line in enumerate(lines):
        if copy := _COPY.fullmatch(line):
            sources[copy[1]] = copy[2]
        elif product := _PRODUCT.match(line):
            origin = tuple(sources.get(register, register) for register in product[1].split(","))
            lines[number] = line.replace(product[1], in_flight.setdefault(origin, product[1]))
        elif "wgmma.wait_group" in line or line.startswith("$L"):
            in_flight.clear()
    return "\n".join(lines)
