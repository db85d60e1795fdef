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


class Judged(NamedTuple):
    """A result, and the ratio that it must reach: at least `target`, or at most if `is_cost`."""

    result: Result
    target: float
    is_cost: bool = False

    @property
    def met(self) -> bool:
        ratio = self.result.ratio
        return ratio <= self.target if self.is_cost else ratio >= self.target

    def fields(self) -> dict[str, object]:
        return {**self.result.fields(), "target": self.target, "met": self.met}

    def line(self) -> str:
        bound = "at most" if self.is_cost else "at least"
        return f"{self.result.line()}; {bound} {self.target:g}x: {'met' if self.met else 'NOT MET'}"
