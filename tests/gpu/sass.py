"""Reads the machine code that NVIDIA's compiler has made of a kernel."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


def parse(listing):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)([^;]*);", listing)
    return [Instruction(int(address, 16), opcode, operands.strip()) for address, opcode, operands in lines]


def disassemble(cubin):
    """Gives a kernel's instructions, its registers, and the bytes that each thread spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
    return parse(listing), int(registers), int(spilled)


def product_loops(code):
    """Gives the body of each loop that has an instruction of the tensor cores, the shortest first."""
    jumps = [
        (instruction, re.search(r"0x([0-9a-f]+)$", instruction.operands))
        for instruction in code
        if instruction.opcode.startswith("BRA")
    ]
    spans = [range(int(target[1], 16), jump.address + 1) for jump, target in jumps if target]
    bodies = [[instruction for instruction in code if instruction.address in span] for span in spans]
    return sorted((body for body in bodies if any("MMA" in instruction.opcode for instruction in body)), key=len)


def count_hazards(code):
    """Counts writes to a register from which a running wgmma may still read its left operand.

    It walks through the code once, and through each loop twice, since a wgmma may outlast its step.
    """
    return sum(map(_count_in_order, [code, *(body * 2 for body in product_loops(code))]))


def _count_in_order(code):
    running = []  # The operand registers of each group that has been committed, and not yet waited for.
    open_group = set()
    count = 0
    for _, opcode, operands in code:
        if "GMMA" in opcode:
            if left := re.match(r"R\d+, R(\d+)", operands):
                open_group |= set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in operands:
                running.append(open_group)
                open_group = set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            allowed = int(operands.split()[-1], 16)
            running = running[max(0, len(running) - allowed) :]
        elif not _written(opcode, operands).isdisjoint(open_group.union(*running)):
            count += 1
    return count


def _written(opcode, operands):
    target = re.match(r"(?:P\w+, )?R(\d+)", operands)
    if not target or opcode.startswith(("ST", "R2UR", "R2P", "BAR", "WARPSYNC", "LDGSTS")):
        return set()
    is_quad = ".128" in opcode or opcode.endswith("88.4")
    is_pair = ".64" in opcode or "WIDE" in opcode or opcode == "CS2R" or opcode.endswith("88.2")
    first = int(target[1])
    if is_quad:
        return set(range(first, first + 4))
    return {first, first + 1} if is_pair else {first}
