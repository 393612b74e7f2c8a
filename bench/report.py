"""The figures as tables: for the terminal, and for the manual."""

from statistics import median

from bench.figures import Comparison, Growth, spread

HEADS = {
    Comparison: ("what", "dshgate", "peer", "its figure", "times better", "target", "verdict"),
    Growth: ("what", "usual", "larger", "growth", "at most", "verdict"),
}


def number(value, digits=3):
    return f"{value:,.0f}" if value >= 100 else f"{value:.{digits if value >= 1 else 2}g}"


def _samples(samples, unit):
    share = spread(samples)
    return f"{number(median(samples))} {unit}" + ("" if share is None else f" ±{share:.0%}")


def cells(figure):
    verdict = {True: "met", False: "missed", None: ""}[figure.met]
    if isinstance(figure, Growth):
        sizes = (_samples(samples, figure.unit) for samples in (figure.usual, figure.large))
        return (
            figure.case,
            *sizes,
            f"{figure.factor:.1f}x",
            f"{figure.most:g}x" if figure.most else "",
            verdict,
        )
    target = (
        f"{figure.limit:g} {figure.unit}" if figure.limit else f"{figure.wanted:g}x" if figure.wanted else ""
    )
    ours, theirs = (_samples(samples, figure.unit) for samples in (figure.ours, figure.theirs))
    return figure.case, ours, figure.peer, theirs, f"{number(figure.advantage)}x", target, verdict


def tables(figures):
    """(heads, rows) for each kind of figure that there is."""
    for kind, heads in HEADS.items():
        if rows := [cells(figure) for figure in figures if isinstance(figure, kind)]:
            yield heads, rows


def markdown(figures, padded=False):
    texts = []
    for heads, rows in tables(figures):
        widths = [max(map(len, column)) if padded else 0 for column in zip(heads, *rows, strict=True)]
        lines = [heads, ["-" * max(width, 3) for width in widths], *rows]
        texts.append("\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines))
    return "\n\n".join(texts)
