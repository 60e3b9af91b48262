"""Renders charts as inline SVG, without scripts or links. Each has its own <style> element."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any
from xml.etree.ElementTree import Element

import pygal
from markupsafe import Markup
from pygal.style import Style

type Series = Mapping[str, Sequence[float | None]]  # by series name, one value per label
type ValueFormatter = Callable[[float], str]

_COLOURS = ("#2f5bd8", "#97a1b3", "#e0a03c", "#3a9c84", "#a566c4")
_WIDTH_PIXELS = 360  # the width of a phone screen, so that text is barely scaled down
_CSS = """inline:
.pygal-chart {display: block; width: 100%; max-width: 480px; height: auto; overflow: visible}
.pygal-chart .axis .line {stroke: #8884 !important; stroke-dasharray: none !important}
.pygal-chart .horizontal .axis .line {display: none}
.pygal-chart .series text.value {fill: currentColor !important; text-anchor: start !important}
.chart-legend {display: flex; flex-wrap: wrap; gap: 0 16px; margin-top: 8px; font-size: 14px}
"""
_LEGEND = Markup('<div class="chart-legend">{}</div>')
_LEGEND_ENTRY = Markup(
    '<span><svg width="16" height="10"><path d="M0 0h10v10H0" fill="{}"/></svg>{}</span>'
)


def render_bar_chart(
    title: str,
    labels: Sequence[str],
    series: Series,
    format_value: ValueFormatter = "{:,.10g}".format,
) -> Markup:
    """Render horizontal bars with their values. `title` is only read by screen readers."""
    chart = pygal.HorizontalBar(
        height=len(labels) * (20 * len(series) + 12) + 10,
        x_labels=labels[::-1],
        show_x_labels=False,
        print_values=True,
        print_values_position="top",
        margin_right=52,
    )
    # pygal draws the first value at the bottom.
    reversed_series = {name: values[::-1] for name, values in series.items()}
    return _render_chart(chart, title, reversed_series, format_value)


def render_column_chart(
    title: str,
    labels: Sequence[str],
    series: Series,
    format_value: ValueFormatter = "{:,.0f}".format,
) -> Markup:
    """Render a time series as stacked columns. Only four of the `labels` are drawn."""
    chart = pygal.StackedBar(
        height=160,
        x_labels=labels,
        x_labels_major_count=4,
        show_minor_x_labels=False,
        min_scale=2,
        max_scale=4,
        margin_right=28,
    )
    return _render_chart(chart, title, series, format_value)


def _render_chart(chart: Any, title: str, series: Series, format_value: ValueFormatter) -> Markup:
    for name, values in series.items():
        chart.add(name, list(values))
    chart.add_xml_filter(lambda svg: _sanitise_svg(svg, title))
    style = Style(
        colors=_COLOURS,
        opacity=1,
        stroke_width=0,
        font_family="inherit",
        background="transparent",
        plot_background="transparent",
        foreground="currentColor",
        foreground_strong="currentColor",
        label_font_size=12,
        major_label_font_size=12,
        value_font_size=12,
        no_data_font_size=14,
    )
    svg = chart.render(
        style=style,
        css=["file://style.css", "file://graph.css", _CSS],
        width=_WIDTH_PIXELS,
        margin=4,
        spacing=8,
        include_x_axis=True,
        value_formatter=format_value,
        truncate_label=24,
        show_legend=False,
        disable_xml_declaration=True,
    )
    # pygal's own legend estimates text widths, so its entries overlap in a wide font.
    legend_entries = Markup().join(map(_LEGEND_ENTRY.format, cycle(_COLOURS), series))
    return Markup(svg) + (_LEGEND.format(legend_entries) if len(series) > 1 else "")


def _sanitise_svg(svg: Element, title: str) -> Element:
    """Remove pygal's scripts, their data, comments and titles, and label `svg` with `title`."""
    for parent in list(svg.iter()):
        parent[:] = [
            child
            for child in parent
            if isinstance(child.tag, str) and child.tag not in ("script", "desc", "title")
        ]
    svg.attrib.update({"role": "img", "aria-label": title})
    return svg
