"""Parses the PTX of one kernel."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    name: str
    flags: list  # what follows the name, between dots
    args: list  # Each is a string, or a list of those between braces.
    guard: str | None
    text: str

    @property
    def type(self):
        return self.flags[-1]


class Program:
    def __init__(self, ptx):
        text = re.sub(r"//.*|^\s*\.(loc|file|pragma)\b.*", "", ptx.split(".section")[0], flags=re.MULTILINE)
        entry = re.search(r"\.entry (\w+)\((.*?)\)[^{]*\{", text, re.DOTALL)
        self.name, self.parameters = entry[1], re.findall(r"\w+_param_\d+", entry[2])
        self.has_specialised_warps = "setmaxnreg" in text
        self.checks_races = not self.has_specialised_warps
        self.code, self.labels, self.jump_tables = [], {}, {}
        for statement in text[entry.end() :].split(";"):
            self._add(" ".join(statement.split()))

    def _add(self, statement):
        while prefix := re.match(r"[{}] ?|([$\w]+) ?:(?!:) ?", statement):
            statement = statement[prefix.end() :]
            if statement.startswith(".branchtargets"):
                self.jump_tables[prefix[1]] = re.findall(r"\$\w+", statement)
            elif prefix[1]:
                self.labels[prefix[1]] = len(self.code)
        if statement and not statement.startswith("."):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
            name, *flags = opcode.split(".")
            args = re.findall(r"\[[^]]*]|\{[^}]*}|[^,]+", rest.replace(" ", ""))
            args = [arg[1:-1].split(",") if arg.startswith("{") else arg for arg in args]
            self.code.append(Instruction(name, flags, args, guard, statement))


def listed(arg):
    return arg if isinstance(arg, list) else [arg]
