// This module displays a job's report in a sandboxed iframe, whose scripts cannot access the API key.

import * as api from "./api.js";
import {
  createActionHandler,
  createElement,
  renderErrorMessage,
  renderHeading,
  renderTextInput,
  setChildren,
} from "./dom.js";
import { renderDownloadButton } from "./files.js";
import { getResourceName } from "./resources.js";

export const REPORT_FILE_NAME = "report.html";
// The reports of these methods can include a waterfall plot for one row.
const METHODS_WITH_ROW_REPORT = ["study", "shapley", "lime"];

export const renderReportDownloads = (jobId, errorElement, rowId) => [
  renderDownloadButton("Download PDF", jobId, "report.pdf", errorElement, rowId),
  renderDownloadButton("Download HTML", jobId, REPORT_FILE_NAME, errorElement, rowId),
];

function renderSandboxedFrame(reportHtml) {
  const frame = createElement("iframe", {
    title: "Report",
    sandbox: "allow-scripts allow-downloads",
    src: "page/viewer.html",
  });
  // A sandboxed iframe has an opaque origin, so the target origin must be "*".
  frame.addEventListener("load", () => frame.contentWindow.postMessage(reportHtml, "*"), { once: true });
  return frame;
}

export async function renderReportView({ id: jobId }) {
  const job = await api.getResource(jobId);
  const [errorElement, downloadActions, reportContainer] = [
    renderErrorMessage(),
    createElement("div.actions"),
    createElement("div.report"),
  ];
  const loadingIndicator = createElement(
    "p.progress-row",
    { role: "status" },
    createElement("progress", { "aria-label": "Report" }),
    "Drawing the report…",
  );

  async function loadReport(rowId) {
    reportContainer.prepend(loadingIndicator);
    const reportHtml = await api
      .downloadFile(jobId, REPORT_FILE_NAME, { rowId })
      .then((blob) => blob.text())
      .finally(() => loadingIndicator.remove());
    const privacyWarning =
      rowId &&
      createElement("p.privacy-warning", `This report and its downloads now hold the personal data of row ${rowId}.`);
    setChildren(reportContainer, privacyWarning || null, renderSandboxedFrame(reportHtml));
    setChildren(downloadActions, renderReportDownloads(jobId, errorElement, rowId));
  }

  const rowIdInput = renderTextInput({ placeholder: "Row id", "aria-label": "Row id" });
  const rowForm =
    METHODS_WITH_ROW_REPORT.includes(job.kind) &&
    createElement(
      "form.row-form",
      { onsubmit: createActionHandler(errorElement, () => loadReport(rowIdInput.value.trim())) },
      rowIdInput,
      createElement("button.secondary", "Add one person"),
    );
  loadReport().catch((error) => setChildren(errorElement, error.message));
  return [
    renderHeading(
      getResourceName(job),
      null,
      rowForm,
      downloadActions,
      createElement("a.button.secondary", { href: `#/jobs/${jobId}` }, "Back"),
    ),
    errorElement,
    reportContainer,
  ];
}
