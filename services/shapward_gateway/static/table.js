// This module renders a dataset: its inferred column types, its join report and its candidate missing-value codes.

import * as api from "./api.js";
import {
  createActionHandler,
  createElement,
  renderBulletList,
  renderCard,
  renderDisclosure,
  renderErrorMessage,
  renderField,
  renderHeading,
  renderSummaryList,
  renderTable,
  renderTextInput,
  setChildren,
} from "./dom.js";
import { createFilePicker, uploadWithProgress } from "./files.js";
import { getResourceName, renderDeleteButton } from "./resources.js";
import { formatCount, formatOptionValue, formatResultValue, formatTimestamp, parseCommaList } from "./labels.js";

const COLUMN_TYPE_LABELS = { integer: "whole number", boolean: "yes or no", mixed: "numbers and text" };

// Each entry is the upload field's name, its label, its placeholder and its help text.
const FILE_OPTIONS = [
  ["sheet", "Sheet", "Such as Baseline", "The sheet's name, if a workbook holds several tables."],
  ["header_rows", "Header rows", "Such as 3, or 1,2", "The rows that hold the column names, from 1. [] means none."],
  ["encoding", "Encoding", "Such as cp1252", "The text encoding, if letters look wrong."],
  ["separator", "Separator", "Such as ; or tab", "The character between the columns of a text file."],
];

// Datasets are immutable, so confirming missing-value codes requires a new upload. This map caches the files and
// options of each upload until the page is reloaded.
const uploadsByDatasetId = new Map();

export const getColumnsWithCandidateCodes = (dataset) =>
  dataset.columns.filter((column) => column.suspect_codes.length);

/** Create the controls that select a dataset's files and parsing options. */
export function createTableInput() {
  const filePicker = createFilePicker(
    "Table files",
    "CSV, Excel, SPSS, Stata, SAS or Parquet. Several are joined on their ids.",
    { multiple: true },
  );
  const missingCodesInput = renderTextInput({ placeholder: "Such as -9999, unknown" });
  const helpText =
    "Values that mean “missing” in every column. Empty cells need no code, and obvious codes are pointed out after the upload.";
  const fileOptionInputs = FILE_OPTIONS.map(([, , placeholder]) => renderTextInput({ placeholder }));
  return {
    filesField: filePicker.field,
    elements: [
      filePicker.field,
      renderDisclosure("Missing values", renderField("Codes for a missing value", missingCodesInput, helpText)),
      renderDisclosure(
        "Sheet, header rows, encoding and separator",
        FILE_OPTIONS.map(([, label, , help], index) => renderField(label, fileOptionInputs[index], help)),
      ),
    ],
    readValue: () => ({
      files: filePicker.getFiles(),
      idColumns: filePicker.getIdColumns(),
      globalCodes: parseCommaList(missingCodesInput.value),
      columnCodes: [],
      fileOptions: Object.fromEntries(FILE_OPTIONS.map(([name], index) => [name, fileOptionInputs[index].value])),
    }),
  };
}

export async function uploadDataset(form, upload) {
  const { files, idColumns, globalCodes, columnCodes, fileOptions } = upload;
  // A column's code list overrides the global list, so merge them. Omit an empty global list, which would declare
  // that no value is a missing-value code.
  const missingCodeEntries = columnCodes
    .map(([name, codes]) => [name, [...globalCodes, ...codes]])
    .concat(globalCodes.length ? [["*", globalCodes]] : []);
  const dataset = await uploadWithProgress(form, "dataset", files, {
    ...fileOptions,
    id_columns: idColumns.some(Boolean) && JSON.stringify(idColumns),
    missing_codes: missingCodeEntries.length && JSON.stringify(Object.fromEntries(missingCodeEntries)),
  });
  uploadsByDatasetId.set(dataset.id, upload);
  return dataset;
}

export async function renderDatasetView({ id, signal }) {
  const [dataset, errorElement] = [await api.getResource(id), renderErrorMessage()];
  // Omit the note about `missing_codes`, because renderMissingCodesCard displays the same information.
  const notes = dataset.notes.filter((note) => !note.includes("until missing_codes"));
  return [
    renderHeading(
      getResourceName(dataset),
      `Table, uploaded ${formatTimestamp(dataset.created_at)}`,
      renderDeleteButton(dataset, errorElement),
      createElement("a.button", { href: `#/new?data=${id}` }, "Analyse this table"),
    ),
    errorElement,
    renderCard(
      null,
      renderSummaryList([
        ["Rows", formatResultValue(dataset.rows)],
        ["Columns", formatResultValue(dataset.columns.length)],
        ["Id column", dataset.id_column ?? "none"],
      ]),
      renderBulletList(notes),
      dataset.join && renderJoinDetails(dataset.join),
    ),
    getColumnsWithCandidateCodes(dataset).length > 0 && renderMissingCodesCard(dataset, signal),
    renderColumnsCard(dataset),
  ];
}

function renderJoinDetails(joinReport) {
  const renamedColumns = Object.entries(joinReport.renamed_columns).map(
    ([name, names]) => `${name} → ${names.join(", ")}`,
  );
  const rowCounts = (joinReport.files ?? []).map(
    ({ name, rows_kept: keptCount, rows_read: readCount }) =>
      `${name}: ${formatResultValue(keptCount)} of ${formatResultValue(readCount)}`,
  );
  return [
    [rowCounts.length, "Rows kept from each file", rowCounts],
    [joinReport.n_unmatched, "Ids left out because a file lacks them", joinReport.unmatched_ids],
    [joinReport.n_conflicting, "Ids left out because their rows disagree", joinReport.conflicting_ids],
    [joinReport.merged_columns.length, "Columns that several files share", joinReport.merged_columns],
    [renamedColumns.length, "Columns renamed because they clash", renamedColumns],
  ].map(
    ([totalCount, title, names]) =>
      totalCount > 0 &&
      renderDisclosure(
        `${title} (${formatResultValue(totalCount)})`,
        createElement("p.muted", names.join(", "), totalCount > names.length && " …"),
      ),
  );
}

function renderMissingCodesCard(dataset, signal) {
  const [cachedUpload, errorElement] = [uploadsByDatasetId.get(dataset.id), renderErrorMessage()];
  const reuploadInput = cachedUpload ? null : createTableInput();
  const candidateColumns = getColumnsWithCandidateCodes(dataset).map(({ name, suspect_codes: candidateCodes }) => ({
    name,
    checkboxes: candidateCodes.map((value) => createElement("input", { type: "checkbox", checked: true, value })),
  }));
  const handleSubmit = createActionHandler(errorElement, async (form) => {
    const upload = cachedUpload ?? reuploadInput.readValue();
    const columnCodes = candidateColumns.map(({ name, checkboxes }) => [
      name,
      checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value),
    ]);
    const updatedDataset = await uploadDataset(form, {
      ...upload,
      columnCodes: [...upload.columnCodes, ...columnCodes],
    }).catch((error) => {
      // Reloading clears the upload cache, so the form then displays a file picker.
      throw cachedUpload ? new Error(`${error.message} To choose the files anew, reload this page.`) : error;
    });
    // Delete the original dataset only if the cached files were uploaded. The API rejects the deletion if a job
    // depends on it.
    if (cachedUpload) await api.deleteResource(dataset.id).catch(() => {});
    if (!signal.aborted) location.replace(`#/datasets/${updatedDataset.id}`);
  });
  return createElement(
    "section.card.warning",
    createElement("h2", "Do these values mean “missing”?"),
    createElement(
      "p",
      `They look like codes rather than measurements. No analysis uses ${candidateColumns.length > 1 ? "these columns" : "this column"} until you confirm. Untick any that is a real value.`,
    ),
    createElement(
      "form",
      { onsubmit: handleSubmit },
      createElement(
        "div.checkbox-list",
        candidateColumns.map(({ name, checkboxes }) =>
          checkboxes.map((checkbox) =>
            createElement("label", checkbox, createElement("span", createElement("b", checkbox.value), " in ", name)),
          ),
        ),
      ),
      reuploadInput && [
        createElement(
          "p",
          `The table must be read again. Choose ${getResourceName(dataset)} once more, with the same settings.`,
        ),
        reuploadInput.elements,
      ],
      createElement("button", "Confirm"),
      errorElement,
    ),
  );
}

function renderColumnsCard(dataset) {
  const rows = dataset.columns.map((column) =>
    createElement(
      "tr",
      createElement("th", { scope: "row" }, column.name),
      createElement(
        "td",
        createElement(
          column.type === "mixed" ? "span.badge.warning" : "span",
          column.name === dataset.id_column ? "id" : (COLUMN_TYPE_LABELS[column.type] ?? column.type),
        ),
      ),
      createElement(
        "td",
        column.missing
          ? `${formatResultValue(column.missing)} (${((100 * column.missing) / dataset.rows).toFixed(1)}%)`
          : "–",
      ),
      createElement(
        "td.muted",
        renderColumnNotes(column).map((note) => createElement("div", note)),
      ),
    ),
  );
  const [tableBody, matchCountElement] = [
    createElement("tbody", rows),
    createElement("span.muted", { role: "status" }),
  ];
  const searchInput = renderTextInput({
    type: "search",
    placeholder: "Find a column",
    "aria-label": "Find a column",
    oninput() {
      const searchText = searchInput.value.toLowerCase();
      setChildren(
        tableBody,
        rows.filter((_, index) => dataset.columns[index].name.toLowerCase().includes(searchText)),
      );
      setChildren(matchCountElement, searchText && formatCount(tableBody.children.length, "column"));
    },
  });
  return renderCard(
    "How the columns were read",
    createElement("div.toolbar", searchInput, matchCountElement),
    renderTable("Columns", ["Column", "Read as", "Missing", "Values and notes"], tableBody),
  );
}

const renderColumnNotes = (column) =>
  [
    column.levels?.join(" · "),
    column.value_labels && formatOptionValue(column.value_labels),
    column.suspect_codes.length && createElement("span.badge.warning", `Suspect: ${column.suspect_codes.join(", ")}`),
    ...column.notes,
  ].filter(Boolean);
