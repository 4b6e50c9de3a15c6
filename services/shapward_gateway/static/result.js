// This module renders the summary and the file list of a successful job.

import { renderFollowUpLinks } from "./analysis.js";
import {
  createElement,
  renderBulletList,
  renderCard,
  renderDisclosure,
  renderErrorMessage,
  renderSummaryList,
  renderTable,
} from "./dom.js";
import { renderDownloadButton } from "./files.js";
import { renderReportDownloads, REPORT_FILE_NAME } from "./report.js";
import { formatFieldName, formatResultValue, getEvidenceLabel } from "./labels.js";

const [MAX_RANKING_ROWS, MAX_FINDINGS] = [12, 5];
// The ranking table displays only these numeric columns. The report documents the others.
const NUMERIC_COLUMNS = ["mean_abs", "value", "error"];
const REFIT_COLUMNS = ["best_rank", "worst_rank"];
const MAGNITUDE_COLUMNS = ["mean_abs", "value"];

export async function renderResultCards(job, result) {
  const [errorElement, followUpLinks] = [renderErrorMessage(), await renderFollowUpLinks(job)];
  const hasReport = result.files.includes(REPORT_FILE_NAME);
  return [
    createElement(
      "section.card.successful",
      createElement(
        "div.heading",
        createElement("h2", hasReport ? "Done. The report explains the result." : "Done"),
        createElement(
          "div.actions",
          hasReport && renderReportDownloads(job.id, errorElement),
          hasReport && createElement("a.button", { href: `#/reports/${job.id}` }, "Open report"),
        ),
      ),
      errorElement,
    ),
    renderPerformanceCard(result.performance),
    result.notes.length > 0 && renderCard("Keep in mind", renderBulletList(result.notes)),
    renderFindingsCard(result.findings),
    renderRankingCard(result.ranking),
    followUpLinks.length > 0 && renderCard("Go on from this result", createElement("div.actions", followUpLinks)),
    renderFilesCard(result),
  ];
}

function renderPerformanceCard(performance) {
  if (!performance?.metric) return null;
  const { metric, value, lower, upper, rows: rowCount, better_than_chance: isBetterThanChance } = performance;
  return renderCard(
    "How good the model is on unseen rows",
    renderSummaryList(
      [
        [formatFieldName(metric), formatResultValue(value)],
        ["95% interval", lower !== undefined && `${formatResultValue(lower)} to ${formatResultValue(upper)}`],
        ["Rows", formatResultValue(rowCount)],
        ["Better than chance", isBetterThanChance !== undefined && formatResultValue(isBetterThanChance)],
      ].filter(([, text]) => text),
    ),
  );
}

const renderEvidenceBadge = (evidence) =>
  createElement(evidence === "model" ? "span.badge" : "span.badge.successful", getEvidenceLabel(evidence));
const renderTruncationNote = (items, maxCount) =>
  items.length > maxCount && createElement("p.muted", `Only the first ${maxCount} are shown here.`);

function renderFindingsCard(findings) {
  if (!findings?.length) return null;
  const listItems = findings
    .slice(0, MAX_FINDINGS)
    .map(({ sentence, evidence }) => [sentence, " ", evidence && renderEvidenceBadge(evidence)]);
  return renderCard("Findings", renderBulletList(listItems), renderTruncationNote(findings, MAX_FINDINGS));
}

function renderRankingCard(ranking) {
  if (!ranking?.length) return null;
  const numericColumns = ranking[0].refits ? [...NUMERIC_COLUMNS, ...REFIT_COLUMNS] : NUMERIC_COLUMNS;
  const columns = Object.keys(ranking[0]).filter(
    (name) => numericColumns.includes(name) || typeof ranking[0][name] === "string",
  );
  const magnitudeColumn = MAGNITUDE_COLUMNS.find((name) => columns.includes(name));
  const topRows = ranking.slice(0, MAX_RANKING_ROWS);
  const maxMagnitude = Math.max(...topRows.map((row) => row[magnitudeColumn])) || 1;
  const renderCell = (row, name) =>
    name === magnitudeColumn
      ? createElement(
          "td",
          createElement(
            "div.magnitude",
            createElement("meter", { max: maxMagnitude, value: row[name], "aria-hidden": "true" }),
            formatResultValue(row[name]),
          ),
        )
      : createElement(
          "td",
          name === "evidence" && row[name] ? renderEvidenceBadge(row[name]) : formatResultValue(row[name]),
        );
  const tableBody = createElement(
    "tbody",
    topRows.map((row) =>
      createElement(
        "tr",
        columns.map((name) => renderCell(row, name)),
      ),
    ),
  );
  return renderCard(
    "At a glance",
    renderTable("At a glance", columns.map(formatFieldName), tableBody),
    renderTruncationNote(ranking, MAX_RANKING_ROWS),
  );
}

function renderFilesCard({ id, files }) {
  function renderFileRow([stem, fileNames]) {
    const errorElement = renderErrorMessage();
    const downloadButtons = fileNames.map((name) =>
      Object.assign(renderDownloadButton(name.split(".").pop(), id, name, errorElement), {
        ariaLabel: `Download ${name}`,
      }),
    );
    return createElement(
      "li",
      createElement("span", stem),
      createElement("div.actions", downloadButtons),
      errorElement,
    );
  }

  const fileNamesByStem = Map.groupBy(files, (name) => name.replace(/\.[^.]*$/, ""));
  return renderCard(
    null,
    renderDisclosure(
      `All files (${files.length})`,
      createElement("p.muted", "Unlike the report, these files may hold row ids and each person's values."),
      createElement("ul.file-list", [...fileNamesByStem].map(renderFileRow)),
    ),
  );
}
