"""A benchmark's findings. Each is a ratio of two figures from the same run."""

from typing import NamedTuple


class Result(NamedTuple):
    name: str
    value: float
    baseline_name: str
    baseline: float
    unit: str  # of both figures

    @property
    def ratio(self) -> float:
        return self.value / self.baseline

    def fields(self) -> dict[str, object]:
        return {**self._asdict(), "ratio": self.ratio}

    def line(self) -> str:
        return (
            f"{self.name:<50} {self.value:>9.4g} {self.unit:<5} {self.ratio:>6.2f}x "
            f"{self.baseline_name} ({self.baseline:.4g})"
        )
