// This module implements file selection, upload and download.

import * as api from "./api.js";
import { createActionHandler, createElement, renderButton, renderField, renderTextInput, setChildren } from "./dom.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

/**
 * Create a file drop zone. If `multiple` is true, selections accumulate and each file has an input for its id
 * column.
 */
export function createFilePicker(label, formatHint, { multiple = false } = {}) {
  let selectedEntries = [];
  const fileListElement = createElement("ul.selected-files");
  const fileInput = createElement("input", { type: "file", multiple, "aria-label": label, onchange: addSelectedFiles });
  const dropZone = createElement(
    "div.drop-zone",
    fileInput,
    createElement("strong", multiple ? "Choose files" : "Choose a file"),
    " or drop here",
    createElement("small", formatHint),
  );

  function addSelectedFiles() {
    const addedEntries = [...fileInput.files].map((file) => ({
      file,
      idColumnInput: renderTextInput({
        placeholder: "Id column: automatic",
        "aria-label": `Id column of ${file.name}`,
      }),
    }));
    const retainedEntries = selectedEntries.filter(
      ({ file }) => !addedEntries.some((otherEntry) => otherEntry.file.name === file.name),
    );
    fileInput.value = "";
    renderFileList(multiple ? [...retainedEntries, ...addedEntries] : addedEntries);
  }

  function renderFileList(entries) {
    selectedEntries = entries;
    setChildren(
      fileListElement,
      selectedEntries.map((entry) =>
        createElement(
          "li",
          createElement("span", entry.file.name),
          multiple && entry.idColumnInput,
          renderButton(
            "Remove",
            () => {
              renderFileList(selectedEntries.filter((otherEntry) => otherEntry !== entry));
              fileInput.focus();
            },
            { "aria-label": `Remove ${entry.file.name}` },
          ),
        ),
      ),
    );
  }

  return {
    field: renderField(createElement("span.visually-hidden", label), createElement("div", dropZone, fileListElement)),
    getFiles: () => selectedEntries.map(({ file }) => file),
    getIdColumns: () => selectedEntries.map(({ idColumnInput }) => idColumnInput.value.trim()),
  };
}

/** Upload `files` and append a progress bar to `form` until the request completes. */
export async function uploadWithProgress(form, resourceType, files, fields) {
  if (!files.length) throw new Error("Choose a file first.");
  // Read one byte of each file first, because browsers report a file modified after selection as a network error.
  await Promise.all(
    files.map((file) =>
      file
        .slice(0, 1)
        .arrayBuffer()
        .catch(() => {
          throw new Error(`“${file.name}” has changed or moved since it was chosen. Choose it again.`);
        }),
    ),
  );
  const [progressBar, statusText] = [
    createElement("progress", { "aria-label": "Upload" }),
    createElement("span", "Sending…"),
  ];
  const statusElement = form.appendChild(createElement("p.progress-row", { role: "status" }, progressBar, statusText));
  try {
    return await api.uploadResource(resourceType, files, fields, (fraction) => {
      progressBar.value = fraction;
      if (fraction < 1) return;
      progressBar.removeAttribute("value");
      setChildren(statusText, "Reading…");
    });
  } finally {
    statusElement.remove();
  }
}

export function renderDownloadButton(label, jobId, fileName, errorElement, rowId) {
  return renderButton(
    label,
    createActionHandler(errorElement, async (buttonElement) => {
      setChildren(buttonElement, "Preparing…");
      const onProgress = (fraction) => setChildren(buttonElement, `${Math.floor(100 * fraction)}%`);
      const blob = await api
        .downloadFile(jobId, fileName, { rowId, onProgress })
        .finally(() => setChildren(buttonElement, label));
      // A blob URL has this page's origin, so use a MIME type that the browser does not execute.
      const objectUrl = URL.createObjectURL(blob.slice(0, blob.size, "application/octet-stream"));
      createElement("a", { href: objectUrl, download: fileName }).click();
      setTimeout(() => URL.revokeObjectURL(objectUrl), OBJECT_URL_LIFETIME_MS);
    }),
  );
}
