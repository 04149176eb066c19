"""From Hopper on, a kernel may start while the one before it drains. Until `griddepcontrol.wait` it must
neither read what that one writes nor write what it reads, so it must not touch global memory at all.
"""

import re

# A prefetch into L2 is no access: that cache is coherent, so it cannot hold a stale value.
_ACCESS = re.compile(r"cp\.(?!\S*prefetch)|(ldu?|st|atom|red)\.(?!\S*(param|shared|local|const))")


def accesses_before_the_wait(ptx):
    """The instructions on global memory that some path from an entry point reaches without waiting."""
    entries = re.sub(r"//.*|\.loc\s.*", "", ptx).split(".entry ")[1:]
    assert entries
    return [access for entry in entries for access in _search(entry[entry.index("{") :])]


def _search(body):
    steps = [step.strip("{} \t\n") for step in re.sub(r"([\w$]+:)(?!:)(?=\s)", r"\1;", body).split(";")]
    pending, seen = [0], set()
    while pending:
        at = pending.pop()
        if at in seen or at == len(steps):
            continue
        seen.add(at)
        guard, instruction = re.fullmatch(r"(@\S+\s+)?(.*)", steps[at], re.DOTALL).groups()
        if _ACCESS.match(instruction):
            yield instruction
        if instruction.startswith("bra"):
            pending.append(steps.index(f"{instruction.split()[-1]}:"))
        if guard or not re.match(r"griddepcontrol\.wait|(bra|ret|exit|trap)\b", instruction):
            pending.append(at + 1)
