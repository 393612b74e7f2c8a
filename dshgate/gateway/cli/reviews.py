"""Prints reviews as a table, with their risks, findings and faults beneath it."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dshgate.gateway.cli import console
from dshgate.gateway.manage.review import Review
from dshgate.gateway.text import visible

_WIDTH_OF_A_PIPE = 1000  # so that no path is broken where a program reads it
_STRONG = {"writes", "network", "listens", "programs", "secrets", "hooks", "host"}


def _cell(items: list[str], wrap_at: int = 100) -> Text:
    lines = [""]
    for item in map(visible, items):
        if lines[-1] and len(lines[-1]) + len(item) > wrap_at:
            lines.append("")
        lines[-1] += f"{item}, "
    return Text("\n".join(line.rstrip() for line in lines).removesuffix(","))


def _table(reviews: Sequence[Review]) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, show_header=False)
    for style in ("bold", "", ""):
        table.add_column(style=style, overflow="fold")
    for review in reviews:
        state = Text("cannot run", "red") if review.faults else Text("ok", "green")
        if review.risks:
            state.append(f", {len(review.risks)} flagged", "yellow")
        table.add_row(Text(visible(review.name)), "state", state)
        for label, items in review.reach.items():
            table.add_row("", label, _cell(items), style="yellow" if label in _STRONG else "")
        table.add_section()
    return table


def print_reviews(reviews: Sequence[Review]) -> int:
    """Returns the worst status."""
    screen = Console(highlight=False)
    if reviews and screen.is_terminal:
        screen.print(_table(reviews))
    elif reviews:
        screen.width = _WIDTH_OF_A_PIPE
        with screen.capture() as captured:
            screen.print(_table(reviews))
        console.say("\n".join(line.rstrip() for line in captured.get().splitlines()))
    screen.line()
    for review in reviews:
        for risk in review.risks:
            screen.print(Text("risk: ", "yellow") + visible(f"{review.name}: {risk}"), soft_wrap=True)
        for finding in review.findings:
            console.say(f"note: {finding.explained(review.name)}")
        for fault in review.faults:
            console.warn(f"dshgate: {review.name}: {str(fault).removeprefix(f'{review.name}: ')}")
    return max((fault.status for review in reviews for fault in review.faults), default=0)
