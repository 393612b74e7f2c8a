"""The figures that have a target, as a bar chart of ratios."""

from bench.figures import Comparison
from bench.report import number

_MET, _MISSED, _INK, _FAINT = "#2f7d6d", "#d9822b", "#1f2933", "#6b7785"
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)


def draw(figures, path):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    shown = [figure for figure in figures if isinstance(figure, Comparison) and figure.goal]
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10, "text.color": _INK}
    )
    picture = Figure(figsize=(9.5, 1.3 + 0.29 * len(shown)), layout="constrained")
    axes = picture.subplots()
    for line, figure in enumerate(shown):
        ratio = figure.advantage
        axes.barh(line, ratio - 1, 0.62, left=1, color=_MET if figure.met else _MISSED)
        axes.vlines(figure.goal, line - 0.42, line + 0.42, _INK, linewidth=2)
        end = max(ratio, figure.goal, 1) * 1.06
        axes.text(end, line, f"{number(ratio, 2)}× {figure.peer}", va="center", fontsize=9)
    axes.set(xscale="log", xlim=(_TICKS[0] * 1.2, _TICKS[-1] * 2), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xticks(_TICKS[1:], [f"{tick:g}×" for tick in _TICKS[1:]], color=_FAINT)
    axes.set_yticks(range(len(shown)), [figure.case for figure in shown], color=_INK)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color="#e6e9ed")
    axes.axvline(1, color=_FAINT, linewidth=0.8)
    axes.spines[:].set_visible(False)
    picture.suptitle("How many times faster, or smaller, dshgate is than each peer", weight="bold")
    target = Line2D([], [], color=_INK, marker="|", markersize=12, markeredgewidth=2, linestyle="")
    keys = [Patch(color=_MET), Patch(color=_MISSED), target]
    picture.legend(keys, ["met", "missed", "target"], loc="outside lower center", ncols=3, frameon=False)
    picture.savefig(path, metadata={"Date": None, "Creator": None})
