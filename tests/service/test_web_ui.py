"""Browser tests of the web UI in Chromium, with all external hosts blocked."""

import io
import re

import numpy as np
import pandas as pd
import pytest
import xgboost
from playwright.sync_api import expect

import shapward
from shapward.registry import METHODS
from tests.service.conftest import upload_inputs
from tests.support.browser import browser, tab  # noqa: F401

TIMEOUT_MS = 240_000
SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "$x$ #1 a/b\\c",
    "βάρος",
    "давление",
    "=1+1",
    "__proto__",
    "a, b",
]


class WebUiDriver:
    """A page object for the web UI with a new tenant. `client` accesses the same tenant through the API."""

    def __init__(self, tab, service):  # noqa: F811
        self.page, self.errors, self.url, self.key = (
            tab.page,
            tab.errors,
            service.url,
            service.create_api_key(),
        )
        self.client = shapward.Client(self.url, self.key)
        self.request_urls = []
        self.page.on("request", lambda request: self.request_urls.append(request.url))
        self.page.set_default_timeout(TIMEOUT_MS)
        self.page.goto(self.url)

    def sign_in(self, route="data"):
        self.page.goto(f"{self.url}/#/{route}")
        # Otherwise the key might be typed into the view that is about to be replaced.
        self.page.reload()
        self.page.get_by_label("Key").fill(self.key)
        self.page.keyboard.press("Enter")
        self.page.get_by_label("Key").wait_for(state="detached")

    def locate_control(self, name):
        page = self.page
        return page.get_by_role("button", name=name, exact=True).or_(
            page.get_by_role("link", name=name, exact=True)
        )

    def click_control(self, name):
        self.locate_control(name).click()

    def click_dialog_button(self, name):
        self.page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()

    def wait_for_text(self, text):
        self.page.get_by_text(text).first.wait_for()

    def locate_field(self, label):
        label_locator = self.page.locator("label, legend").filter(
            has_text=re.compile(f"^{label}( optional)?$")
        )
        return self.page.locator(".field").filter(has=label_locator)

    def get_field_error(self, label):
        return self.locate_field(label).locator(".error:not(:empty)").inner_text()

    def choose_files(self, label, *files):
        self.page.get_by_label(label, exact=True).set_input_files(files)

    def upload_files(self, upload_type, *files):
        self.click_control("Data")
        self.choose_files({"table": "Table files", "model": "Model file"}[upload_type], *files)
        self.click_control(f"Upload {upload_type}")
        self.page.locator(".summary-list, .error:not(:empty)").wait_for()
        assert not self.page.locator(".error:not(:empty)").all_inner_texts()

    def select_job_kind(self, name):
        tile = self.page.locator(".tile").filter(has=self.page.get_by_text(name, exact=True))
        tile.wait_for(state="attached")
        if not tile.is_visible():
            self.page.get_by_text("Other analyses").click()
        tile.click()

    def submit_job_form(self):
        """Submit the job form and return the created job."""
        self.click_control("Start")
        self.page.locator(".error:not(:empty), .settings").first.wait_for(state="attached")
        assert not self.page.locator(".error:not(:empty)").all_inner_texts()
        return self.client.get(self.page.url.rpartition("/")[2])

    def wait_for_job_success(self):
        status_card = self.page.locator(".card.successful, .card.failed")
        assert "failed" not in status_card.get_attribute("class"), status_card.inner_text()

    def download_file(self, name):
        with self.page.expect_download() as download:
            self.click_control(name)
        return download.value.path().read_bytes()

    def focus_with_tab_key(self, name):
        """Press Tab until the control whose text or ARIA label is `name` has the focus."""
        for _ in range(60):
            self.page.keyboard.press("Tab")
            if (
                self.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText")
                == name
            ):
                return
        raise AssertionError(f"Control {name!r} did not receive the focus within 60 Tab key presses")

    def list_resource_ids(self, resource):
        return [item["id"] for item in self.client.list(resource)]


@pytest.fixture
def web_ui(tab, embedded_service):  # noqa: F811
    driver = WebUiDriver(tab, embedded_service)
    with driver.client:
        yield driver
    assert not [url for url in driver.request_urls if driver.key in url]
    # Chromium logs each HTTP error response. Tests that cause none assert that `errors` is empty.
    assert not [error for error in driver.errors if not error.startswith("Failed to load resource")]


def build_csv_payload(name, table):
    return {"name": name, "mimeType": "text/csv", "buffer": table.to_csv(index=False).encode()}


def test_upload_to_interactive_sandboxed_report(web_ui, sample_inputs):
    web_ui.sign_in()
    web_ui.upload_files("table", sample_inputs.csv)
    web_ui.upload_files("model", sample_inputs.model_file)
    web_ui.click_control("Explain this model")
    web_ui.select_job_kind("Interactions")
    web_ui.submit_job_form()
    web_ui.wait_for_job_success()
    assert web_ui.download_file("Download PDF").startswith(b"%PDF")
    web_ui.click_control("Open report")
    report = web_ui.page.frame_locator("iframe")
    slider, edges = report.get_by_role("slider").first, report.locator("#graph .edge")
    slider.press("End")
    max_edge_count = edges.count()
    slider.press("Home")
    assert edges.count() < max_edge_count
    assert not web_ui.errors

    isolation_check_script = """() => [() => parent.sessionStorage, () => sessionStorage,
        () => parent.document].map((get) => {
        try { get(); return "reached"; } catch (error) { return error.name; }
    })"""
    assert report.locator("body").evaluate(isolation_check_script) == ["SecurityError"] * 3


def test_study_requires_only_table_and_outcome(web_ui, sample_inputs):
    web_ui.sign_in()
    web_ui.upload_files("table", sample_inputs.csv)
    web_ui.click_control("Analyse this table")
    web_ui.locate_field("Outcome").get_by_role("combobox").select_option("stay")
    job = web_ui.submit_job_form()
    assert (job["kind"], job["options"], list(job["inputs"])) == ("study", {"outcome": "stay"}, ["data"])
    web_ui.click_control("Cancel")
    web_ui.click_dialog_button("Cancel the analysis")
    web_ui.wait_for_text("was stopped")
    assert web_ui.client.get(job["id"])["status"] == "dismissed"
    assert not web_ui.errors


def test_trained_model_is_selectable_for_later_jobs(web_ui, sample_inputs):
    dataset = web_ui.client.upload_dataset(sample_inputs.csv)
    train_job = web_ui.client.submit("train", data=dataset, outcome="stay", max_depth=2, n_estimators=10)
    web_ui.sign_in(f"jobs/{train_job['id']}")
    web_ui.wait_for_job_success()
    web_ui.click_control("Shapley values")
    assert web_ui.submit_job_form()["inputs"] == {"model": train_job["id"], "data": dataset["id"]}


def test_upload_joins_files_and_confirms_missing_codes(web_ui):
    ids = [f"P{index}" for index in range(40)]
    lab_table = pd.DataFrame(
        {"patient_id": ids, "iq": [-9999, *range(80, 119)], "debt": [0, -9999, *range(38)]}
    )
    ward_table = pd.DataFrame({"bed": range(39), "who": ids[:39], "note": ["unsure", *["fine"] * 38]})[::-1]
    web_ui.sign_in()
    web_ui.choose_files("Table files", build_csv_payload("labs.csv", lab_table))
    web_ui.choose_files("Table files", build_csv_payload("ward.csv", ward_table))
    web_ui.page.get_by_label("Id column of ward.csv").fill("who")
    web_ui.page.get_by_text("Missing values").click()
    web_ui.page.get_by_label("Codes for a missing value").fill("unsure")
    web_ui.click_control("Upload table")
    web_ui.wait_for_text("Ids left out because a file lacks them (1)")
    web_ui.page.get_by_label("-9999 in debt").uncheck()
    web_ui.click_control("Confirm")
    web_ui.locate_control("Confirm").wait_for(state="detached")
    [table] = web_ui.client.list("datasets")
    missing_counts = {column["name"]: column["missing"] for column in table["columns"]}
    assert (table["rows"], missing_counts["iq"], missing_counts["debt"], missing_counts["note"]) == (
        39,
        1,
        0,
        1,
    )
    assert not any(column["suspect_codes"] for column in table["columns"])
    assert not web_ui.errors


def test_upload_with_ambiguous_header_succeeds_with_header_rows(web_ui):
    survey_table = pd.DataFrame({"age": ["How old are you?", 40, 50], "weight": ["Your weight", 70, 80]})
    web_ui.sign_in()
    web_ui.choose_files(
        "Table files", build_csv_payload("survey.csv", survey_table.assign(id=["Name", "a", "b"]))
    )
    web_ui.click_control("Upload table")
    assert "header_rows" in web_ui.get_field_error("Table files")
    web_ui.page.get_by_text("Sheet, header rows, encoding and separator").click()
    web_ui.page.get_by_label("Header rows", exact=True).fill("1")
    web_ui.click_control("Upload table")
    web_ui.wait_for_text("Row 2 holds units or descriptions")
    assert [dataset["rows"] for dataset in web_ui.client.list("datasets")] == [2]


def test_job_rejected_for_missing_codes_links_to_confirmation(web_ui, sample_inputs):
    table_with_missing_code = sample_inputs.table.assign(urea=[-9999, *sample_inputs.table.urea[1:]])
    web_ui.client.upload_model(sample_inputs.model_file)
    original_dataset_id = web_ui.client.upload_dataset(table_with_missing_code)["id"]
    web_ui.sign_in("new?kind=shapley")
    web_ui.click_control("Start")
    assert "'urea' contains -9999" in web_ui.get_field_error("Table")
    web_ui.click_control("Settle the table's codes")
    web_ui.choose_files("Table files", build_csv_payload("coded.csv", table_with_missing_code))
    web_ui.click_control("Confirm")
    web_ui.locate_control("Confirm").wait_for(state="detached")
    # The reselected files may differ from the originals, so the original dataset is retained.
    assert web_ui.list_resource_ids("datasets")[1] == original_dataset_id
    web_ui.click_control("New analysis")
    web_ui.select_job_kind("Shapley values")
    assert web_ui.submit_job_form()["inputs"]["data"] != original_dataset_id


def test_errors_are_displayed_at_invalid_field(web_ui, sample_inputs):
    page = web_ui.page
    page.get_by_label("Key").fill("wrong")
    web_ui.click_control("Sign in")
    assert "not known" in web_ui.get_field_error("Key")
    web_ui.sign_in()
    web_ui.click_control("Upload table")
    assert "Choose a file" in web_ui.get_field_error("Table files")
    web_ui.choose_files("Model file", sample_inputs.csv)
    web_ui.click_control("Upload model")
    assert "not a model" in web_ui.get_field_error("Model file")

    incomplete_dataset_id = web_ui.client.upload_dataset(sample_inputs.table.drop(columns="pulse"))["id"]
    upload_inputs(web_ui.client, sample_inputs)
    web_ui.click_control("New analysis")
    web_ui.select_job_kind("Importance (SAGE)")
    web_ui.click_control("Start")
    assert "needed" in web_ui.get_field_error("Outcome")
    page.get_by_label("Outcome", exact=True).select_option("age")
    web_ui.click_control("Start")
    assert "own features" in web_ui.get_field_error("Outcome")
    page.get_by_label("Outcome", exact=True).select_option("stay")
    for input_text, expected_message in (("0,5", "not a number"), ("7", "less than or equal to 1")):
        page.get_by_text("More options").click()
        page.get_by_label("Tolerance").fill(input_text)
        page.get_by_text("More options").click()
        web_ui.click_control("Start")
        assert expected_message in web_ui.get_field_error("Tolerance")
        expect(page.get_by_label("Tolerance")).to_be_focused()
        page.get_by_text("More options").click()
    page.get_by_text("More options").click()
    page.get_by_label("Tolerance").fill("")
    page.get_by_label("Table", exact=True).select_option(incomplete_dataset_id)
    web_ui.click_control("Start")
    assert "pulse" in web_ui.get_field_error("Table")
    assert not web_ui.list_resource_ids("jobs")


def test_special_characters_in_names_are_displayed_and_sent_unchanged(web_ui):
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(60, len(SPECIAL_CHARACTER_NAMES))),
        columns=SPECIAL_CHARACTER_NAMES,
    )
    model = xgboost.XGBRegressor(n_estimators=10, max_depth=3, n_jobs=1).fit(
        table.to_numpy(), table.sum(axis=1)
    )
    web_ui.client.upload_model(model, features=SPECIAL_CHARACTER_NAMES)
    page, file_name, group_name = web_ui.page, "<b>№1 & co.csv", "<i>ομάδα</i>"
    web_ui.sign_in()
    web_ui.upload_files("table", build_csv_payload(file_name, table))
    assert page.locator("h1").inner_text() == file_name
    assert page.locator("tbody th").all_inner_texts() == SPECIAL_CHARACTER_NAMES
    web_ui.click_control("Analyse this table")
    web_ui.select_job_kind("Shapley values")
    web_ui.locate_field("Groups").get_by_role("combobox").select_option("custom")
    page.get_by_label("Group name").fill(group_name)
    page.get_by_text("Choose its columns").click()
    for name in SPECIAL_CHARACTER_NAMES[-2:]:
        page.get_by_label(name, exact=True).check()
    assert web_ui.submit_job_form()["options"] == {"groups": {group_name: SPECIAL_CHARACTER_NAMES[-2:]}}
    web_ui.wait_for_job_success()
    players = {group_name, *SPECIAL_CHARACTER_NAMES[:-2]}
    assert set(page.locator("tbody td:first-child").all_inner_texts()) == players
    web_ui.click_control("Open report")
    for name in players:
        page.frame_locator("iframe").get_by_text(name).first.wait_for(state="attached")
    assert not web_ui.errors


def test_workflow_is_operable_by_keyboard(web_ui, sample_inputs):
    page, keyboard = web_ui.page, web_ui.page.keyboard
    web_ui.client.upload_model(sample_inputs.model_file)
    expect(page.get_by_label("Key")).to_be_focused()
    keyboard.type(f"{web_ui.key}\n")

    def activate_control(name):
        page.locator("main:not([inert])").get_by_text(name, exact=True).first.wait_for()
        web_ui.focus_with_tab_key(name)
        keyboard.press("Enter")

    web_ui.locate_control("Upload table").wait_for()
    with page.expect_file_chooser() as chooser:
        web_ui.focus_with_tab_key("Table files")
        keyboard.press("Space")
    chooser.value.set_files(sample_inputs.csv)
    activate_control("Upload table")
    activate_control("Analyse this table")
    web_ui.locate_control("Start").wait_for()
    keyboard.press("Tab")
    keyboard.press("ArrowDown")
    keyboard.press("ArrowDown")
    activate_control("Start")
    web_ui.wait_for_job_success()
    activate_control(page.get_by_text("All files").inner_text())
    with page.expect_download() as download:
        web_ui.focus_with_tab_key("Download values.csv")
        keyboard.press("Enter")
    values = pd.read_csv(io.BytesIO(download.value.path().read_bytes()), index_col=0)
    assert np.allclose(values, shapward.shapley(sample_inputs.model, sample_inputs.table).values, atol=1e-6)


def test_cascading_delete_requires_second_confirmation(web_ui, sample_inputs):
    inputs = upload_inputs(web_ui.client, sample_inputs)
    job = web_ui.client.submit("shapley", **inputs)["id"]
    web_ui.sign_in(f"datasets/{inputs['data']}")
    for confirmation_label, expected_job_ids in (("Keep", [job]), ("Delete them all", [])):
        web_ui.click_control("Delete")
        web_ui.click_dialog_button("Delete")
        web_ui.click_dialog_button(confirmation_label)
        web_ui.page.locator("[aria-busy]").wait_for(state="detached")
        assert web_ui.list_resource_ids("jobs") == expected_job_ids
    web_ui.wait_for_text("No tables yet")


def test_every_job_kind_has_form_with_all_fields(web_ui):
    web_ui.sign_in()
    for name, method in METHODS.items():
        web_ui.click_control("Results")
        web_ui.wait_for_text("No analyses yet")
        web_ui.page.goto(f"{web_ui.url}/#/new?kind={name}")
        web_ui.locate_control("Start").wait_for()
        assert web_ui.page.locator(".field").count() == len(method.options.model_fields) + len(method.inputs)
    assert not web_ui.errors


def test_key_persists_on_reload_and_is_cleared_on_sign_out(web_ui):
    web_ui.sign_in("jobs")
    web_ui.page.reload()
    web_ui.wait_for_text("No analyses yet")
    web_ui.click_control("Sign out")
    web_ui.page.get_by_label("Key").wait_for()
    assert web_ui.page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0


def test_api_page_works_offline(web_ui):
    web_ui.click_control("API")
    web_ui.page.locator(".opblock", has_text="/healthz").click()
    web_ui.click_control("Try it out")
    web_ui.click_control("Execute")
    expect(web_ui.page.locator(".live-responses-table")).to_contain_text('"ok"', timeout=TIMEOUT_MS)
    assert not web_ui.errors


def test_only_sandboxed_report_viewer_allows_inline_scripts(embedded_service):
    with embedded_service.create_http_client() as http:
        page_policy, viewer_policy = (
            http.get(path).headers["Content-Security-Policy"] for path in ("/", "/page/viewer.html")
        )
        assert http.get("/page/web.py").status_code == 404
    assert page_policy.startswith("default-src 'none'") and "unsafe" not in page_policy
    assert viewer_policy.startswith("default-src 'none'") and "sandbox" in viewer_policy
    assert "allow-same-origin" not in viewer_policy and "connect-src" not in viewer_policy


def test_invalid_key_redirects_to_sign_in(web_ui):
    web_ui.sign_in()
    web_ui.page.evaluate("sessionStorage.setItem(sessionStorage.key(0), 'withdrawn')")
    web_ui.click_control("Results")
    expect(web_ui.page.get_by_label("Key")).to_be_focused(timeout=TIMEOUT_MS)


def test_earlier_job_can_be_edited_and_resubmitted(web_ui, sample_inputs):
    options = {"groups": {"salts": ["sodium", "urea"]}, "method": "tree-path", "tolerance": 0.5}
    earlier_job = web_ui.client.submit("shapley", **upload_inputs(web_ui.client, sample_inputs), **options)
    upload_inputs(web_ui.client, sample_inputs)
    web_ui.sign_in(f"jobs/{earlier_job['id']}")
    web_ui.click_control("Change and run again")
    web_ui.page.get_by_label("Seed").fill(str(2**60 + 1))
    job = web_ui.submit_job_form()
    assert (job["inputs"], job["options"]) == (earlier_job["inputs"], options | {"seed": 2**60 + 1})


def test_report_includes_row_id_only_on_request(web_ui, sample_inputs):
    job = web_ui.client.submit("shapley", **upload_inputs(web_ui.client, sample_inputs))
    web_ui.sign_in(f"jobs/{job['id']}")
    web_ui.click_control("Open report")
    web_ui.page.frame_locator("iframe").locator("h1").wait_for()
    assert b"P007" not in web_ui.download_file("Download HTML")
    web_ui.page.get_by_label("Row id").fill("P007")
    web_ui.click_control("Add one person")
    web_ui.wait_for_text("personal data of row P007")
    web_ui.page.frame_locator("iframe").get_by_text("P007").first.wait_for()
    assert b"P007" in web_ui.download_file("Download HTML")
    assert not web_ui.errors
