import csv
import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

import shapward
from shapward.reports import fonts
from shapward.reports.figures.layout import FigureLayout
from tests.reports.cohort import FEATURE_NAMES, OUTCOME_COLUMN, RARE_CATEGORY
from tests.reports.parsers import ReportParser, extract_pdf_pages, extract_svg_texts

RESULT_KINDS = ["shapley", "sage", "lime", "interactions", "interaction_graph", "patterns", "validity"]


def extract_all_text(report):
    page = ReportParser(report.html())
    figure_texts = [text for image in page.images for text in extract_svg_texts(image)]
    return " ".join([page.text, str(page.graph_data), *figure_texts, *extract_pdf_pages(report.pdf())])


@pytest.mark.parametrize("result_kind", RESULT_KINDS)
def test_feature_names_are_rendered_verbatim(reports, result_kind):
    page, pdf_text = (
        ReportParser(reports[result_kind].html()),
        " ".join(extract_pdf_pages(reports[result_kind].pdf())),
    )
    figure_texts = {text for image in page.images for text in extract_svg_texts(image)}
    assert set(FEATURE_NAMES) <= figure_texts
    for feature_name in FEATURE_NAMES:
        assert feature_name in pdf_text
        assert feature_name in page.text or feature_name in [
            node["name"] for node in page.graph_data["nodes"]
        ]
    assert page.tags.count("script") == 1 + (page.graph_data is not None)
    assert "i" not in page.tags


@pytest.mark.parametrize("result_kind", RESULT_KINDS)
def test_report_omits_row_ids_and_rare_categories(reports, result_kind):
    report_text = extract_all_text(reports[result_kind])
    assert "PAT-" not in report_text
    assert RARE_CATEGORY not in report_text


def test_report_includes_frequent_categories(reports):
    assert "высокая" in ReportParser(reports["shapley"].html()).text
    assert "Tukey's comparisons" in extract_all_text(reports["patterns"])


def test_scatter_is_rasterized_and_graph_data_has_bin_means(reports, table):
    page = ReportParser(reports["interactions"].html())
    for image in page.images[1:]:
        assert b"<image" in image
        assert image.count(b"<use") + image.count(b"<path") < len(table) / 2
    node = next(node for node in page.graph_data["nodes"] if node["name"] == FEATURE_NAMES[0])
    binned_values = np.sort(table[FEATURE_NAMES[0]]).reshape(16, -1)
    np.testing.assert_allclose(node["fine"]["x"], binned_values.mean(axis=1), rtol=1e-4)


def test_edge_trend_equals_binned_signed_interaction(reports, results, table):
    graph_data, result = ReportParser(reports["interactions"].html()).graph_data, results["interactions"]
    edge = graph_data["arrows"][0]
    source, target = (graph_data["nodes"][edge[endpoint]]["name"] for endpoint in ("source", "target"))
    signed_interaction = result.pair(source, target) * np.sign(result.main_effects[target].to_numpy())
    expected = signed_interaction[np.argsort(table[source])].reshape(16, -1).mean(axis=1)
    assert {source, target} == set(FEATURE_NAMES[:2])
    np.testing.assert_allclose(edge["trend"], expected, rtol=1e-2)


@pytest.mark.parametrize("result_kind", RESULT_KINDS)
def test_text_stays_within_figure_bounds(reports, result_kind):
    from matplotlib import rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    from shapward.reports.figures.layout import MATPLOTLIB_STYLE

    for figure in reports[result_kind].document.figures[:4]:
        with rc_context(MATPLOTLIB_STYLE):
            figure.draw(layout := FigureLayout())
            layout.apply_layout()
            layout.figure.set_dpi(300)
            bounding_box = layout.figure.get_tightbbox(FigureCanvasAgg(layout.figure).get_renderer())
        assert min(bounding_box.min) >= 0, figure.name
        assert (bounding_box.max <= layout.figure.get_size_inches()).all(), figure.name


def test_small_sample_has_no_figures_unless_row_is_requested(model, table):
    result = shapward.shapley(model, table[5:8], background=table)
    assert not result.report().document.figures
    report = result.report(row="PAT-0006")
    (waterfall,) = report.document.figures
    prediction = model.predict(table[6:7])[0]
    assert any(
        text.endswith(f"End: {prediction:#.3g}".replace("-", "−"))
        for text in extract_svg_texts(waterfall.svg)
    )
    assert "should not be interpreted alone" in ReportParser(report.html()).text


def test_waterfall_rejects_unknown_row_and_unsupported_result(results):
    with pytest.raises(shapward.OptionError, match="No explained row has the id 'nobody'"):
        results["shapley"].report(row="nobody")
    with pytest.raises(shapward.OptionError, match="has no waterfall"):
        results["sage"].report(row="PAT-0001")


def test_chance_level_alert_precedes_performance_section(results, table):
    shuffled_outcome = table[OUTCOME_COLUMN].sample(frac=1, random_state=0).to_numpy()
    report = shapward.patterns(
        table, results["interactions"], shuffled_outcome, rows="held-out", manual_num=2
    ).report()
    first_page = extract_pdf_pages(report.pdf())[0]
    assert first_page.index("no better than chance") < first_page.index("How good is the model?")
    assert "is associated with" not in extract_all_text(report)


def test_skipped_test_is_not_reported_as_failed(results, table):
    text = ReportParser(
        shapward.validity(table, results["interactions"], OUTCOME_COLUMN, rows="training").report().html()
    ).text
    assert "No feature was tested" in text
    assert "Not tested" in text
    assert "Not passed" not in text


def test_reported_p_and_q_values_match_result(reports, results):
    text = ReportParser(reports["validity"].html()).text
    for p in results["validity"].table[["p_linear", "q_smooth", "q_outcome"]].to_numpy().ravel():
        assert (f"{p:.1e}" if p < 0.001 else f"{p:#.3g}").replace("-", "−") in text


def test_character_without_glyph_is_escaped_as_code_point(results):
    unassigned_character = "\U000e0f00"
    report = results["sage"].report(
        labels={FEATURE_NAMES[0]: f"odd{unassigned_character}\x07", FEATURE_NAMES[1]: "血糖"}
    )
    assert "odd[U+E0F00][U+0007]" in extract_svg_texts(report.document.figures[0].svg)
    pdf_text = " ".join(extract_pdf_pages(report.pdf()))
    assert "odd[U+E0F00]" in pdf_text
    assert "Unicode numbers" in pdf_text
    assert ("血糖" if fonts.find_font("血") else "[U+8840][U+7CD6]") in pdf_text


def test_csv_export_escapes_formulas(results, tmp_path):
    for result_kind, result in results.items():
        result.save(tmp_path / result_kind)
    csv_fields = {
        csv_field
        for path in tmp_path.glob("*/*.csv")
        for row in csv.reader(io.StringIO(path.read_text("utf-8")))
        for csv_field in row
    }
    assert "'=SUM(A1)" in csv_fields
    assert not [csv_field for csv_field in csv_fields if csv_field.startswith("=")]


def test_save_to_directory_writes_all_files_and_removes_stale_waterfall(results, tmp_path):
    results["shapley"].report(tmp_path, row="PAT-0009")
    assert (tmp_path / "figure-waterfall.svg").exists()
    report = results["shapley"].report(tmp_path, units={FEATURE_NAMES[0]: "mmol/L"}, value_units="points")
    assert {path.name for path in tmp_path.iterdir()} == set(report.files)
    assert Image.open(tmp_path / "figure-beeswarm.png").width > 1200
    labels = extract_svg_texts((tmp_path / "figure-dependence.svg").read_bytes())
    assert {f"{FEATURE_NAMES[0]} (mmol/L)", "Contribution (points)"} <= set(labels)


def test_save_to_directory_draws_each_figure_once_with_identical_html(
    results, reports, tmp_path, monkeypatch
):
    expected_html, saved_figures, savefig = reports["shapley"].html(), set(), Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        saved_figures.add(figure)
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    report = results["shapley"].report(tmp_path)
    assert len(saved_figures) == len(report.document.figures)
    assert (tmp_path / "report.html").read_text("utf-8") == expected_html


def test_loaded_result_produces_identical_report(results, reports, tmp_path):
    results["patterns"].save(tmp_path)
    assert shapward.load_result(tmp_path).report().html() == reports["patterns"].html()


def test_listing_files_imports_no_rendering_library(results, tmp_path):
    results["interactions"].save(tmp_path)
    code = (
        f"import shapward, sys; shapward.load_result({str(tmp_path)!r}).report().files; print(*sys.modules)"
    )
    imported_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert not {"matplotlib", "typst"} & set(imported_modules.split())


def test_html_size_does_not_grow_with_row_count():
    html_sizes = []
    for row_count in (2000, 30_000):
        features = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 2)), columns=["a", "b"])
        html_sizes.append(len(shapward.patterns(features, np.tanh(features)).report().html()))
    assert html_sizes[1] < 1.2 * html_sizes[0]


def test_multiclass_report_with_degenerate_columns_has_no_nan():
    from sklearn.ensemble import RandomForestClassifier

    rng = np.random.default_rng(0)
    long_name = "very_long_name_" * 12
    table = pd.DataFrame({long_name: rng.normal(size=60), "constant": 1.0, "empty": np.nan, "zeros": 0.0})
    table["gaps"], table["skewed"] = np.where(rng.random(60) < 0.3, np.nan, 1.0), rng.lognormal(0, 4, 60)
    table.loc[0, "zeros"] = 1
    forest = RandomForestClassifier(5, max_depth=3, random_state=0).fit(table, rng.integers(3, size=60))
    for result in (
        shapward.shapley(forest, table),
        shapward.shapley(forest, table, groups={"both": [long_name, "skewed"]}, output_index=0),
        interactions_result := shapward.interactions(forest, table, output_index=1),
        shapward.interactions(
            forest, table, groups={"both": [long_name, "skewed"]}, output_index=1, top_percent=100
        ),
        shapward.interactions(forest, table, output_index=1, node_threshold=99),
    ):
        assert not re.search(r"\bnan\b|<NA>", extract_all_text(result.report(row=3)))
    assert not re.search(
        r"\bnan\b|<NA>", extract_all_text(shapward.patterns(table, interactions_result).report())
    )


@pytest.mark.parametrize(("output", "units"), [("margin", "log-odds"), ("response", "probability")])
def test_classifier_axis_label_includes_value_units(table, tmp_path, output, units):
    from sklearn.linear_model import LogisticRegression

    features = table[FEATURE_NAMES[:2]][:30]
    model = LogisticRegression().fit(features, table[OUTCOME_COLUMN][:30] > 0)
    shapward.shapley(model, features, output=output).save(tmp_path)
    figure = shapward.load_result(tmp_path).report().render("figure-beeswarm.svg")
    assert f"Contribution to the prediction ({units})" in extract_svg_texts(figure)


def test_graph_report_omits_rare_category():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.normal(size=50), "gene": ["common"] * 47 + [RARE_CATEGORY] * 3})
    tensor = rng.normal(size=(50, 2, 2))
    graph = shapward.interaction_graph(table, tensor + tensor.transpose(0, 2, 1), top_percent=100)
    assert RARE_CATEGORY in set(graph.nodes["level"].dropna())
    assert RARE_CATEGORY not in extract_all_text(graph.report())
