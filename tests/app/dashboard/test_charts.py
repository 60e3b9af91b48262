import pytest

from app.charts import render_bar_chart, render_column_chart

SCRIPT_TAG = "<script>alert(1)</script>"


@pytest.mark.parametrize("render_chart", [render_bar_chart, render_column_chart])
def test_chart_escapes_labels_and_contains_no_scripts(page, render_chart):
    page.set_content(
        render_chart(f'">{SCRIPT_TAG}', ["<img src=x>", "b"], {SCRIPT_TAG: [1, 2], "z": [3, None]})
    )
    assert page.locator("script, img, a").count() == 0
    assert page.locator("[role=img]").get_attribute("aria-label") == f'">{SCRIPT_TAG}'
    assert {SCRIPT_TAG, "<img src=x>"} <= set(page.locator("text, span").all_text_contents())


def test_bars_are_ordered_top_down_and_start_at_zero(page):
    page.set_content(render_bar_chart("Sales", ["first", "second"], {"sales": [100, 50]}))
    boxes = (bar.bounding_box() for bar in page.locator(".bar rect").all())
    upper, lower = sorted(boxes, key=lambda box: box["y"])
    assert upper["width"] == pytest.approx(2 * lower["width"], rel=0.01)


@pytest.mark.parametrize("render_chart", [render_bar_chart, render_column_chart])
@pytest.mark.parametrize("values", [[], [0], [None]])
def test_empty_series_renders_svg(render_chart, values):
    assert render_chart("Sales", ["a"] * len(values), {"sales": values}).startswith("<svg")
