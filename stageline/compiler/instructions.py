"""From a schedule to each device's instructions, with every transfer derived, and the check that they finish."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from stageline.compiler.cost import cost
from stageline.compiler.plan import Device, Fetch, Instruction, Load, Plan, Program, Recv, Request, Run, Send
from stageline.compiler.schedules import SCHEDULES
from stageline.ir.errors import Error
from stageline.ir.graph import Phase, Role, Value
from stageline.ir.operators import EFFECTS


def schedule(plan: Plan, request: Request) -> None:
    """Each device has the list of instructions that makes one update."""
    routes = _Routes(plan)
    begin = [Run(program, 0) for program in plan.programs if program.phase is Phase.BEGIN]
    end = [Run(program, 0) for program in plan.programs if program.phase >= Phase.REDUCE]
    passes = routes.instructions([*begin, *_interleave(plan, request, routes)], Phase.BACKWARD)
    for device, lists in enumerate(zip(passes, routes.instructions(end, Phase.UPDATE), strict=True)):
        held = (value for program in plan.programs if program.device == device for value in program.inputs)
        plan.devices.append(Device(*lists, [value for value in dict.fromkeys(held) if value.is_variable]))


def frame(program: Program) -> tuple[int, bool]:
    """Programs with the same frame hand values over in place: a stage's two passes, or its once-only phases."""
    return program.stage, program.phase.repeats


def written_variables(program: Program) -> list[Value]:
    return list(dict.fromkeys(program.view(node.operands[0]).base for node in program.nodes if node.op in EFFECTS))


class _Routes:
    """Where each program's inputs come from, and where its outputs go."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.maker = {value: program for program in plan.programs for value in program.outputs}
        self.arriving: dict[Program, list[Value]] = defaultdict(list)
        self.leaving: dict[Program, list[tuple[Value, int]]] = defaultdict(list)
        self.fetched: dict[Program, list[tuple[Value, str]]] = defaultdict(list)
        present = {(frame(program), value) for value, program in self.maker.items()}
        for program in plan.programs:
            for value in program.inputs:
                if not value.is_variable and (frame(program), value) not in present:
                    present.add((frame(program), value))
                    self.arriving[program].append(value)
                    if value.role is Role.RESULT:
                        self.leaving[self.maker[value]].append((value, program.device))
        for name, value in plan.graph.outputs.items():
            self.fetched[self.maker[value]].append((value, name))

    def instructions(self, runs: list[Run], last: Phase) -> list[list[Instruction]]:
        """For each device, its share of the runs with their transfers."""
        lists: list[list[Instruction]] = [[] for _ in range(max(self.plan.graph.devices) + 1)]
        for run in runs:
            lists[run.program.device] += self.around(run)
        self.copy_variables(lists, written_in=last)
        return lists

    def around(self, run: Run) -> Iterator[Instruction]:
        program, micro = run.program, run.micro
        for value in self.arriving[program]:
            maker = self.maker.get(value)
            yield Recv(program, micro, value, maker.device) if maker else Load(program, micro, value)
        yield run
        yield from (Send(program, micro, value, target) for value, target in self.leaving[program])
        yield from (Fetch(program, micro, value, name) for value, name in self.fetched[program])

    def copy_variables(self, lists: list[list[Instruction]], written_in: Phase) -> None:
        """Brings other devices' copies up to date: a tied weight's partial gradients, or the weight itself."""
        programs = self.plan.programs
        writers = {
            x: program for program in programs if program.phase is written_in for x in written_variables(program)
        }
        copies = {(x, program.device): program for program in programs for x in program.inputs if x in writers}
        remote = [(x, writers[x], reader) for (x, device), reader in copies.items() if device != writers[x].device]
        for value, writer, reader in remote:
            lists[writer.device].append(Send(writer, 0, value, reader.device))
        for value, writer, reader in remote:
            lists[reader.device].append(Recv(reader, 0, value, writer.device))


def _interleave(plan: Plan, request: Request, routes: _Routes) -> Iterator[Run]:
    """The stages' passes in the order in which they would start, which settles who goes first on a shared device."""
    programs = {(program.stage, program.phase): program for program in plan.programs if program.phase.repeats}
    stages = len(plan.graph.devices)
    queues = [
        deque(
            Run(programs[stage, phase], micro)
            for phase, micro in SCHEDULES[request.schedule](stage, stages, request.micro_batches)
            if (stage, phase) in programs
        )
        for stage in range(stages)
    ]
    needs = {p: {routes.maker[value] for value in p.inputs if value in routes.maker} for p in programs.values()}
    duration = {program: 1 + sum(map(cost, program.nodes)) for program in programs.values()}
    finished: dict[Run, float] = {}
    free: dict[int, float] = defaultdict(float)
    while any(queues):
        starts = {}
        for run in (queue[0] for queue in reversed(queues) if queue):
            before = [Run(program, run.micro) for program in needs[run.program]]
            if all(other in finished for other in before):
                starts[run] = max([free[run.program.device], *(finished[other] for other in before)])
        if not starts:
            waiting = ", ".join(f"{queue[0].program} of micro-batch {queue[0].micro}" for queue in queues if queue)
            raise Error(f"The schedule {request.schedule!r} would deadlock: none of these can start: {waiting}.")
        run = min(starts, key=starts.__getitem__)
        finished[run] = free[run.program.device] = starts[run] + duration[run.program]
        yield queues[run.program.stage].popleft()


def check_deadlock(plan: Plan, request: Request | None = None) -> None:
    """Every device gets to the end of its lists, and every message sent is received."""
    _dry_run([deque(device.passes) for device in plan.devices])
    _dry_run([deque(device.update) for device in plan.devices])


def _dry_run(lists: list[deque[Instruction]]) -> None:
    in_flight: Counter[tuple[int, int, Value, int]] = Counter()
    moved = True
    while moved:
        moved = False
        for device, pending in enumerate(lists):
            while pending:
                match pending[0]:
                    case Send(_, micro, value, target):
                        in_flight[device, target, value, micro] += 1
                    case Recv(_, micro, value, source):
                        if not in_flight[source, device, value, micro]:
                            break
                        in_flight[source, device, value, micro] -= 1
                pending.popleft()
                moved = True
    stuck = [
        f"device {device} at `{format_instruction(pending[0])}`" for device, pending in enumerate(lists) if pending
    ]
    if stuck:
        raise Error(f"The plan would deadlock, with {' and '.join(stuck)}.")
    for source, target, value, _ in +in_flight:
        raise Error(f"In the plan, device {source} sends {value.name} to device {target}, which never receives it.")


def format_instruction(instruction: Instruction) -> str:
    micro = f" #{instruction.micro}" if instruction.program.phase.repeats else ""
    match instruction:
        case Run(program):
            return f"run {program}{micro}"
        case Load(value=value):
            return f"load {value.name}{micro}"
        case Recv(value=value, source=source):
            return f"recv {value.name}{micro} from device {source}"
        case Send(value=value, target=target):
            return f"send {value.name}{micro} to device {target}"
        case Fetch(name=name):
            return f"fetch {name}{micro}"
