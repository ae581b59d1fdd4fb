"""Steps as the runtime's instructions. Sizes become arithmetic on the slots of a frame."""

from collections.abc import Iterable, Sequence

import numpy as np

from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.graph import runtime
from cpu_tbe.graph.callbacks import FOREIGN_CALLBACK
from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.ir import sizes
from cpu_tbe.graph.ir.sizes import Atom, Formula, Size, Symbol
from cpu_tbe.graph.kernels.base import SLOT_BITS
from cpu_tbe.graph.lowering.places import SLOTS, Argument, BeginLoop, Call, Measure, Place, Step
from cpu_tbe.system.arrays import Ints, address_of

_OPCODES = {"min": runtime.MIN, "max": runtime.MAX, "div": runtime.DIVIDE}
_LARGEST = 1 << 62 - SLOT_BITS


class Assembler:
    """What depends on lengths alone goes to `setup`, which runs once for all the rows that have those lengths."""

    def __init__(self, lengths: Sequence[str]) -> None:
        self.lengths = {name: len(SLOTS) + at for at, name in enumerate(lengths)}
        self.slots, self.of_symbols = len(SLOTS) + len(lengths), dict(SLOTS)
        self._setup: list[list[int]] = []
        self._code: list[list[int]] = []
        self._arguments: list[int] = []
        self._of_lengths: dict[Size, int] = {}
        self._known: dict[Size, int] = {}

    def new_slot(self) -> int:
        self.slots += 1
        if self.slots >> SLOT_BITS:
            raise Unsupported("its program is too large")
        return self.slots - 1

    def slot_of(self, symbol: Symbol) -> int:
        if symbol.kind == "length":
            return self.lengths[symbol.name]
        if symbol not in self.of_symbols:
            self.of_symbols[symbol] = self.new_slot()
        return self.of_symbols[symbol]

    def operand(self, size: Size) -> int:
        """A slot plus a constant, as one word."""
        if not isinstance(size, Formula):
            return max(-_LARGEST, min(size, _LARGEST)) << SLOT_BITS
        constant = size.terms.get((), 0)
        rest = size - constant
        assert isinstance(rest, Formula)
        return self._slot(rest) + (constant << SLOT_BITS)

    def _slot(self, size: Formula) -> int:
        *others, (term, factor) = sorted(size.terms.items(), key=lambda each: not all(map(_is_of_lengths, each[0])))
        if not others and factor == 1 and len(term) == 1 and isinstance(term[0], Symbol):
            return self.slot_of(term[0])
        is_steady = all(symbol.kind == "length" for symbol in size.symbols)
        known, code = (self._of_lengths, self._setup) if is_steady else (self._known, self._code)
        if size not in known:
            if not others and factor == 1 and len(term) == 1:
                assert isinstance(term[0], sizes.Call)
                instruction = [_OPCODES[term[0].name], self.operand(term[0].left), self.operand(term[0].right), 0]
            else:
                times, rest = (
                    sizes.product(atom.size for atom in term[:-1]) * factor,
                    Formula(dict(others)) if others else 0,
                )
                instruction = [
                    runtime.MULTIPLY_ADD,
                    self.operand(times),
                    self.operand(term[-1].size),
                    self.operand(rest),
                ]
            known[size] = self.new_slot()
            code.append([instruction[0], known[size], *instruction[1:]])
        return known[size]

    def set_up(self, slot: int, size: Size) -> None:
        self._setup.append([runtime.MULTIPLY_ADD, slot, 0, 0, self.operand(size)])

    def _argument(self, argument: Argument) -> int:
        if isinstance(argument, Place):
            return self.operand(argument.offset + (argument.buffer.address if argument.buffer else 0))
        return self.operand(argument)

    def routine(self, steps: Iterable[Step]) -> int:
        """Where it starts, or -1 if it does nothing."""
        first, code, loops = len(self._code), self._code, list[tuple[int, dict[Size, int]]]()
        self._known, calls = {}, 0
        for step in steps:
            if isinstance(step, Call):
                words, calls = [self._argument(argument) for argument in (*step.arguments, *step.split)], calls + 1
                kernel = compile_kernel(step.kernel) if step.kernel else FOREIGN_CALLBACK
                code.append([runtime.CALL, 0, kernel, len(self._arguments), 8 * len(step.arguments) * bool(step.split)])
                self._arguments += words
            elif isinstance(step, Measure):
                operands = self._argument(step.place), self.operand(step.symbol.high)
                code.append([runtime.MEASURE, self.slot_of(step.symbol), *operands, 0])
            elif isinstance(step, BeginLoop):
                counter, times = self.slot_of(step.step), self.operand(step.times)
                code += [[runtime.MULTIPLY_ADD, counter, 0, 0, 0], [runtime.SKIP_UNLESS_LESS, 0, counter, times, 0]]
                loops.append((len(code) - 1, dict(self._known)))
            else:
                (test, self._known), counter = loops.pop(), self.slot_of(step.step)
                code.append([runtime.MULTIPLY_ADD, counter, 0, 0, counter + (1 << SLOT_BITS)])
                code.append([runtime.SKIP_UNLESS_LESS, test - len(code), 0, 0, 0])
                code[test][1] = len(code) - test
        code.append([runtime.STOP, 0, 0, 0, 0])
        return first if calls else -1

    def finish(self) -> tuple[Ints, Ints, int]:
        """The instructions, the arguments that they point into, and where the setup starts."""
        arguments = np.array([*self._arguments, 0], np.int64)
        code = np.array([*self._code, *self._setup, [runtime.STOP, 0, 0, 0, 0]], np.int64)
        is_call = code[:, 0] == runtime.CALL
        code[is_call, 3] = address_of(arguments) + 8 * code[is_call, 3]
        return code, arguments, len(self._code)


def _is_of_lengths(atom: Atom) -> bool:
    return all(symbol.kind == "length" for symbol in atom.size.symbols)
