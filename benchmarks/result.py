"""What measuring a case gives."""

from dataclasses import dataclass, field


@dataclass
class Figure:
    rounds: list[float]  # the best time of each round, in seconds
    error: float | None = None
    setup: int = 0  # a peer's place among the trial's peers
    megabytes: float | None = None

    @property
    def seconds(self) -> float:
        return min(self.rounds)


@dataclass
class Result:
    suite: str
    case: str
    shape: str
    way: str
    threads: int
    ours: Figure
    peers: dict[str, Figure]
    reused: bool = False  # the peers' figures come from an earlier run
    floor: float | None = None
    flops: float | None = None
    goal: str = ""
    met: bool | None = None
    kinds: list[str] = field(default_factory=list)
    seed: int = 0

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=lambda name: self.peers[name].seconds, default=None)

    @property
    def ratio(self) -> float | None:
        return self.peers[self.fastest_peer].seconds / self.ours.seconds if self.fastest_peer else None

    @property
    def loses(self) -> bool:
        return self.ratio is not None and self.ratio < 1

    @property
    def spread(self) -> tuple[float, float] | None:
        """The lowest and the highest ratio within one round, if there were several."""
        if not self.fastest_peer or min(len(self.ours.rounds), len(self.peers[self.fastest_peer].rounds)) < 2:
            return None
        pairs = zip(self.peers[self.fastest_peer].rounds, self.ours.rounds, strict=False)
        ratios = [self.ratio, *(theirs / ours for theirs, ours in pairs)]
        return min(ratios), max(ratios)
