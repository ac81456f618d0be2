"""From a schedule to each device's instructions, with every transfer derived."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from stageline.compiler.lowering.cost import program_seconds
from stageline.compiler.plan import (
    Channel,
    Device,
    Fetch,
    Instruction,
    Load,
    Move,
    Plan,
    Program,
    Recv,
    Request,
    Run,
    Send,
    Share,
)
from stageline.compiler.schedules import lanes_of, take_turns
from stageline.ir.graph import Phase, Role, Value
from stageline.ir.operators import EFFECTS, MOVE


def schedule(plan: Plan, request: Request) -> None:
    """Each device has the list of instructions that makes one update, and a mailbox for each tensor that it is sent."""
    routes = _Routes(plan)
    begin = [Run(program, 0) for program in plan.programs if program.phase is Phase.BEGIN]
    end = [Run(program, 0) for program in plan.programs if program.phase >= Phase.REDUCE]
    passes = routes.instructions([*begin, *_passes(plan, request, routes)], (Phase.BACKWARD, Phase.WEIGHTS))
    plan.devices = [Device(*lists, []) for lists in zip(passes, routes.instructions(end, [Phase.UPDATE]), strict=True)]
    held = dict.fromkeys((program.device, x) for program in plan.programs for x in program.inputs if x.is_variable)
    for device, value in held:
        plan.devices[device].variables.append(value)
    plan.mailboxes = {channel: min(room, request.micro_batches) for channel, room in routes.room.items()}


def frame(program: Program) -> tuple[int, bool]:
    """Programs with the same frame hand values over in place: a stage's passes, or its once-only phases."""
    return program.stage, program.phase.repeats


def written_variables(program: Program) -> list[Value]:
    return list(dict.fromkeys(program.base(node.operands[0]) for node in program.nodes if node.op in EFFECTS))


class _Routes:
    """Where each program's inputs come from, and where its outputs go."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.maker = {value: program for program in plan.programs for value in program.outputs}
        moves = (node for node in plan.graph.nodes if node.op == MOVE)
        self.moves = {x.output: Move(x.operands[0], x.attrs["source"], x.attrs["target"]) for x in moves}
        present = {(frame(program), value) for value, program in self.maker.items()}
        self.maker |= {value: self.maker[move.sent] for value, move in self.moves.items()}
        self.arriving: dict[Program, list[Value]] = defaultdict(list)
        self.leaving: dict[Program, list[tuple[Value, int]]] = defaultdict(list)
        self.fetched: dict[Program, list[tuple[Value, str]]] = defaultdict(list)
        self.room: dict[Channel, int] = defaultdict(int)  # a message for each stage that it skips, and two
        for program in plan.programs:
            for value in program.inputs:
                if not value.is_variable and (frame(program), value) not in present:
                    present.update([(frame(program), value)] if program.replica is None else [])
                    self.arriving[program].append(value)
                    if value.role is Role.RESULT:
                        maker = self.maker[value]
                        self.leaving[maker].append((value, program.device))
                        lead = abs(program.stage - maker.stage) if program.phase.repeats else 0
                        self.room[maker.device, program.device, value] += lead + 1
        for name, value in plan.graph.outputs.items():
            self.fetched[self.maker[value]].append((value, name))

    def make_room(self, runs: list[Run]) -> None:
        """For as many messages as are on their way at once, when programs start in this order."""
        waiting = Counter[Channel]()
        for program in (run.program for run in runs):
            waiting.subtract(
                (self.maker[x].device, program.device, x) for x in self.arriving[program] if x in self.maker
            )
            for channel in ((program.device, target, value) for value, target in self.leaving[program]):
                waiting[channel] += 1
                self.room[channel] = max(self.room[channel], waiting[channel])

    def instructions(self, runs: list[Run], last: Collection[Phase]) -> list[list[Instruction]]:
        """For each device, its share of the runs with their transfers."""
        lists: list[list[Instruction]] = [[] for _ in self.plan.chips]
        for run in runs:
            lists[run.program.device] += self.around(run)
        self.share_variables(lists, written_in=last)
        self.copy_variables(lists, written_in=last)
        return lists

    def around(self, run: Run) -> Iterator[Instruction]:
        program, micro = run.program, run.micro
        for value in self.arriving[program]:
            maker = self.maker.get(value)
            yield (
                Recv(program, micro, value, maker.device, self.moves.get(value))
                if maker
                else Load(program, micro, value)
            )
        yield run
        yield from (Send(program, micro, x, target, self.moves.get(x)) for x, target in self.leaving[program])
        yield from (Fetch(program, micro, value, name) for value, name in self.fetched[program])

    def share_variables(self, lists: list[list[Instruction]], written_in: Collection[Phase]) -> None:
        """Replicas add up what their passes accumulated, and hand on the weights that only one of them updated."""
        shared: dict[tuple[int, int | None], tuple[Program, dict[Value, None]]] = {}
        for program in self.plan.programs if self.plan.replicas > 1 else ():
            if program.phase in written_in and (program.phase.repeats or program.replica is not None):
                values = shared.setdefault((program.device, program.replica), (program, {}))[1]
                values |= dict.fromkeys(x for x in written_variables(program) if x not in self.plan.keepers)
        for (device, root), (program, values) in shared.items():
            lists[device] += [Share(program, 0, tuple(values), root)] if values else []

    def copy_variables(self, lists: list[list[Instruction]], written_in: Collection[Phase]) -> None:
        """Brings other devices' copies up to date: a tied weight's partial gradients, or the weight itself."""
        programs = self.plan.programs
        writers = {x.name: (x, p) for p in programs if p.phase in written_in for x in written_variables(p)}
        copies = {(x, p.device): p for p in programs for x in p.inputs if x.is_variable and x.name in writers}
        arrivals = []
        for (value, device), reader in copies.items():
            written, writer = writers[value.name]
            if device != writer.device:
                move = Move(written, written.parts, value.parts) if written.parts and value.parts else None
                move = None if written is value else move
                lists[writer.device].append(Send(writer, 0, value, device, move))
                arrivals.append(Recv(reader, 0, value, writer.device, move))
        for arrival in arrivals:
            lists[arrival.program.device].append(arrival)


def _passes(plan: Plan, request: Request, routes: _Routes) -> list[Run]:
    """The stages' passes in the order in which they would start, which settles who goes first on a shared device."""
    programs = {(program.stage, program.phase): program for program in plan.programs if program.phase.repeats}
    devices, training = plan.passing, any(phase is not Phase.FORWARD for _, phase in programs)
    lanes = lanes_of(plan.layout.schedule, devices, request.micro_batches, training)
    lanes = [[action for action in lane if action[:2] in programs] for lane in lanes]
    needs = {
        key: list({(maker.stage, maker.phase) for x in program.inputs if (maker := routes.maker.get(x))})
        for key, program in programs.items()
    }
    shared = len(lanes) > len(set(devices))
    with plan.at_capacity():
        duration = {key: program_seconds(x, plan.chips[x.device]) if shared else 1.0 for key, x in programs.items()}
    runs = [Run(programs[stage, phase], micro) for stage, phase, micro in take_turns(lanes, devices, needs, duration)]
    if shared:  # a sender that waited for room would keep its device from another stage's turn
        routes.make_room(runs)
    return runs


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
        case Share(values=values, root=root):
            return (
                f"sum {len(values)} tensors over the replicas"
                if root is None
                else f"take {len(values)} weights from replica {root}"
            )
        case Fetch(name=name):
            return f"fetch {name}{micro}"
