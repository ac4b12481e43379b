"""A run's results, as JSON and as a Markdown table. Given a JSON file, prints its table."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

# Of an H100 SXM and an H200 SXM, by their data sheets.
PEAK_FLOPS = 989e12
PEAK_BYTES_PER_SECOND = {"H100": 3.35e12, "H200": 4.8e12}

HEADER = (
    "| Row | Work | attnd ms | Rate | Of the limit | Peer | Peer ms | Speed-up | Target |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- | --- |"
)


@dataclass
class Result:
    name: str
    work: str
    backward: bool
    flops: float
    moved_bytes: float
    peer: str
    card: str
    recorded: str  # The card of the peer's time, if that is from another run.
    must: float | None
    ms: float | None = None
    peer_ms: float | None = None
    errors: list[str] = field(default_factory=list)

    @property
    def speed_up(self) -> float | None:
        return self.peer_ms / self.ms if self.ms and self.peer_ms else None

    @property
    def passed(self) -> bool:
        return not self.errors and (self.must is None or (self.speed_up or 0) >= self.must)

    def rate(self) -> tuple[str, str]:
        """In the unit of whichever limit bounds the row, and as a share of that limit."""
        if not self.ms:
            return "", ""
        bounds = [
            (self.flops, PEAK_FLOPS, 0, "TFLOP/s"),
            (self.moved_bytes, PEAK_BYTES_PER_SECOND[self.card], 2, "TB/s"),
        ]
        amount, peak, digits, unit = max(bounds, key=lambda bound: bound[0] / bound[1])
        rate = amount / self.ms * 1e3
        return f"{rate / 1e12:.{digits}f} {unit}", f"{rate / peak:.0%}"

    def line(self) -> str:
        cells = [
            self.name,
            self.work,
            f"{self.ms:.3f}" if self.ms else "failed",
            *self.rate(),
            f"{self.peer}, recorded" + f" on an {self.recorded}" * (self.recorded != self.card)
            if self.recorded
            else self.peer,
            f"{self.peer_ms:.3f}" if self.peer_ms else "failed" if self.peer else "",
            f"{self.speed_up:.2f}" if self.speed_up else "",
            f"{self.must:g}" if self.must else "",
        ]
        return f"| {' | '.join(cells)} |"


@dataclass
class Results:
    machine: str
    rows: list[Result]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n", "utf-8")

    @staticmethod
    def load(path: Path) -> Results:
        saved = json.loads(path.read_text("utf-8"))
        return Results(saved["machine"], [Result(**row) for row in saved["rows"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="from run.py --json")
    results = Results.load(parser.parse_args().json)
    print(results.machine, "", HEADER, *(row.line() for row in results.rows), sep="\n")
