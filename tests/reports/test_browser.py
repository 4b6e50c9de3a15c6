import pytest
from PIL import Image

from tests.reports.cohort import FEATURE_NAMES, SCRIPT_TAG_NAME


@pytest.fixture
def page(tab, reports, tmp_path):
    reports["interactions"].save(tmp_path / "report.html")
    tab.page.goto((tmp_path / "report.html").as_uri())
    yield tab.page
    assert not tab.errors


def test_slider_filtering_matches_library_graph(page, results):
    graph, edges = results["interactions"].graph(), page.locator("#graph .edge")
    assert edges.count() == len(graph.arrows) > 0
    page.locator("#graph-top-percent").fill("60")
    assert edges.count() == len(graph.redraw(top_percent=60).arrows) > len(graph.arrows)
    node_threshold = round(graph.nodes["mean_abs"].nlargest(4)[2:].mean(), 4)
    page.locator("#graph-min-effect").fill(str(node_threshold))
    assert page.locator("#graph .node").count() == 3
    assert edges.count() == len(graph.redraw(top_percent=60, node_threshold=node_threshold).arrows)
    page.locator("#graph-top-percent").press("Home")
    assert edges.count() == 0


def test_dragging_node_updates_incident_edges(page):
    circle, edge_path = page.locator("#graph .node circle").first, page.locator("#graph .edge path").last
    circle.hover()
    initial_box, initial_path_data = circle.bounding_box(), edge_path.get_attribute("d")
    page.mouse.down()
    page.mouse.move(
        initial_box["x"] + initial_box["width"] / 2 + 70,
        initial_box["y"] + initial_box["height"] / 2 + 40,
        steps=3,
    )
    page.mouse.up()
    final_box = circle.bounding_box()
    assert (final_box["x"] - initial_box["x"], final_box["y"] - initial_box["y"]) == pytest.approx(
        (70, 40), abs=3
    )
    assert edge_path.get_attribute("d") != initial_path_data
    assert page.locator("#graph-plots svg").count() == 0


def test_click_or_enter_key_shows_detail_plots(page):
    plot_panel = page.locator("#graph-plots")
    page.locator("#graph .node circle").first.click()
    assert plot_panel.locator("svg").count() == 1
    assert f"Main effect of {SCRIPT_TAG_NAME}" in plot_panel.inner_text()
    page.locator("#graph .edge polygon").last.click()
    assert plot_panel.locator("svg").count() == 4
    assert FEATURE_NAMES[1] in plot_panel.inner_text()
    page.locator("#graph-top-percent").fill("100")
    for button in page.locator("#graph [role=button]").all():
        button.dispatch_event("keydown", {"key": "Enter"})
    assert set(page.locator("#graph .node text").all_text_contents()) == set(FEATURE_NAMES)


def test_figures_download_as_svg_and_png(page, reports):
    for suffix in ("svg", "png"):
        with page.expect_download() as download:
            page.locator(f"[data-file='figure-beeswarm.{suffix}']").click()
        assert download.value.suggested_filename == f"figure-beeswarm.{suffix}"
        if suffix == "svg":
            assert download.value.path().read_bytes() == reports["interactions"].render("figure-beeswarm.svg")
        else:
            assert len(Image.open(download.value.path()).getcolors(1 << 24)) > 100


def test_mobile_viewport_has_no_horizontal_overflow(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
