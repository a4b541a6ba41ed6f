"""What the benchmarks' tables and plots share."""

OURS, RIVAL, OTHER = "#0072b2", "#e69f00", "#b8b8b8"


def cell(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:#.3g}"
