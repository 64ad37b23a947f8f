"""Runs a case: checks every contender's result, then times them in turns, on this thread."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module

from benchmarks.case import Call, Case, Setup, Suite, Trial, installed
from benchmarks.result import Figure, Result
from benchmarks.timing import best_time, held_to, wait_until_idle

ROUNDS = 5
PATIENCE = 10  # budgets; a slow contender sits out the remaining rounds once it has had this many
LONG_CALL = 2.0  # seconds; warming up changes little in a call this long, so the first one counts
HOPELESS, CLOSE = 2.0, 1.2  # a set-up's time over its peer's best, after one timing and after several


@dataclass
class Contender:
    name: str
    call: Call
    error: float | None
    estimate: float  # seconds, from before the rounds
    setup: int = 0  # its place among the trial's peers
    rounds: list[float] = field(default_factory=list)
    spent: float = 0

    def take_turn(self, budget: float) -> None:
        """A short call runs at least twice, as the first finds the caches cold and the workers asleep."""
        if self.spent < max(PATIENCE * budget, 1e-3):
            wait_until_idle()
            start = time.perf_counter()
            self.rounds.append(best_time(self.call, budget / ROUNDS, 1 + (self.estimate < budget / 2)))
            self.spent += time.perf_counter() - start

    @property
    def figure(self) -> Figure:
        return Figure(self.rounds, self.error, self.setup)


def enter(name: str, setup: Setup, trial: Trial, place: int = 0) -> Contender:
    """Set a contender up and check its result."""
    call = setup()
    wait_until_idle()
    start, work = time.perf_counter(), time.process_time()
    result = call()
    seconds, work = time.perf_counter() - start, time.process_time() - work
    error = trial.error(result) if trial.error else None
    if error is not None and not error <= trial.tolerance:
        raise AssertionError(f"{name} is wrong: its error is {error:.1e}, over {trial.tolerance:.0e}")
    if min(seconds, work) > LONG_CALL:  # and not a short call in a process that was held up
        return Contender(name, call, error, seconds, place, [seconds], spent=float("inf"))
    return Contender(name, call, error, seconds, place)


def finalists(trial: Trial, budget: float) -> list[Contender]:
    """Each peer's best set-up, and its second if that is close. The others are freed as they drop out."""
    setups, best = list(trial.peers), dict[str, list[Contender]]()
    names = [name for name, _ in setups]
    for place, (name, setup) in enumerate(setups):
        new, rivals = enter(name, setup, trial, place), best.get(name, [])
        if names.count(name) > 1 and not new.rounds:
            wait_until_idle()
            new.estimate = min(new.estimate, best_time(new.call, budget / 50, least=1))
            if new.estimate < min([PATIENCE * budget / 2, *(HOPELESS * one.estimate for one in rivals)]):
                new.estimate = min(new.estimate, best_time(new.call, budget / 10, least=1))
        first, *others = sorted([*rivals, new], key=lambda one: one.estimate)
        best[name] = [first, *(one for one in others[:1] if one.estimate < CLOSE * first.estimate)]
    return [one for kept in best.values() for one in kept]


def best_of_each(contenders: Iterable[Contender]) -> dict[str, Figure]:
    best: dict[str, Figure] = {}
    for one in contenders:
        if one.name not in best or one.figure.seconds < best[one.name].seconds:
            best[one.name] = one.figure
    return best


def judge(
    suite: Suite, case: Case, seconds: float, peers: dict[str, Figure], floor: float | None
) -> tuple[str, bool | None]:
    """The case's goal in words, and whether it is met. Being near the floor never excuses a loss."""
    goals, checks = [], []
    if case.target and peers:
        ratio = min(figure.seconds for figure in peers.values()) / seconds
        near_floor = bool(suite.floor_target and floor and seconds <= suite.floor_target * floor)
        goals.append(f"{case.target:.3g}x")
        checks.append(ratio >= case.target or (near_floor and ratio >= 1))
    if case.time_limit:
        goals.append(f"{case.time_limit * 1e6:g} us")
        checks.append(seconds <= case.time_limit)
    return ", ".join(goals), all(checks) if checks else None


def measure(
    suite: Suite, case: Case, threads: int, budget: float, saved: dict[str, Figure] | None = None
) -> list[Result]:
    """One result for each way in. `saved` stands in for the peers."""
    for name in filter(installed, ("torch", "cv2")):  # a set-up that loaded one would get all the cores
        import_module(name)
    with held_to(threads):
        trial = case.build(threads).with_peers_listed()
    with held_to(threads):  # again, for the libraries that building the trial loaded
        ours = [enter(name, way.setup, trial) for name, way in trial.ways.items()]
        theirs = finalists(trial, budget) if saved is None else []
        floors = [enter("floor", lambda: trial.floor, Trial({}))] if trial.floor else []
        for _ in range(ROUNDS):
            for contender in (*ours, *theirs, *floors):
                contender.take_turn(budget)
    peers = best_of_each(theirs) if saved is None else saved
    floor = floors[0].figure.seconds if floors else None
    results = []
    for one, way in zip(ours, trial.ways.values(), strict=True):
        rivals = {peer: figure for peer, figure in peers.items() if peer in (way.rivals or peers)}
        verdict = judge(suite, case, one.figure.seconds, rivals, floor)
        where = (suite.name, case.name, case.shape, one.name, threads)
        results.append(
            Result(*where, one.figure, rivals, bool(saved), floor, case.flops, *verdict, list(case.kinds))
        )
    return results
