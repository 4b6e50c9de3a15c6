// This module renders step 1 of the page: the dataset and model upload forms, and the model view.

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
  showFieldError,
} from "./dom.js";
import { createFilePicker, uploadWithProgress } from "./files.js";
import { navigateTo, renderDeleteButton, renderPaginatedList, renderResourceLink } from "./resources.js";
import { getUploadFields } from "./schema.js";
import { createTableInput, getColumnsWithCandidateCodes, uploadDataset } from "./table.js";
import { formatCount, formatFieldName, formatOptionValue, formatTimestamp } from "./labels.js";

export async function renderDataView({ signal }) {
  const [datasetPage, modelPage, uploadFields] = await Promise.all([
    api.listResources("dataset"),
    api.listResources("model"),
    getUploadFields("ModelUpload"),
  ]);
  return [
    renderHeading(
      "Data",
      "Start with a table that has a row for each person. A model is optional: Shapward can train one.",
    ),
    createElement(
      "div.column-layout",
      renderCard(
        "Tables",
        renderDatasetUploadForm(signal),
        renderPaginatedList(datasetPage, renderDatasetRow, "No tables yet."),
      ),
      renderCard(
        "Models",
        renderModelUploadForm(uploadFields, signal),
        renderPaginatedList(modelPage, renderModelRow, "No uploaded models."),
      ),
    ),
  ];
}

const renderResourceRow = (resource, sizeText, badge) =>
  createElement(
    "li",
    createElement(
      "div",
      renderResourceLink(resource),
      createElement("small", `${sizeText} · ${formatTimestamp(resource.created_at)}`),
    ),
    badge,
  );
const renderModelRow = (model) =>
  renderResourceRow(model, `${formatCount(model.features.length, "feature")}, ${model.task}`);
const renderDatasetRow = (dataset) =>
  renderResourceRow(
    dataset,
    `${formatCount(dataset.rows, "row")}, ${formatCount(dataset.columns.length, "column")}`,
    getColumnsWithCandidateCodes(dataset).length > 0 && createElement("span.badge.warning", "Codes to settle"),
  );

function renderDatasetUploadForm(signal) {
  const [tableInput, errorElement] = [createTableInput(), renderErrorMessage()];
  const handleSubmit = createActionHandler(errorElement, async (form) => {
    try {
      const dataset = await uploadDataset(form, tableInput.readValue());
      if (!signal.aborted) navigateTo(`datasets/${dataset.id}`);
    } catch (error) {
      showFieldError(tableInput.filesField, error.message.replace("in id_columns", "as the id column beside its file"));
    }
  });
  return createElement(
    "form",
    { onsubmit: handleSubmit },
    tableInput.elements,
    createElement("button", "Upload table"),
    errorElement,
  );
}

function renderModelUploadForm(uploadFields, signal) {
  const filePicker = createFilePicker("Model file", "CatBoost, XGBoost, LightGBM, MLflow zip, skops or ONNX. Never a pickle.");
  const errorElement = renderErrorMessage();
  const optionControls = uploadFields.map(({ name, helpText, examples }) => {
    const input = renderTextInput({ placeholder: examples && `Such as ${examples[0]}` });
    return { name, input, field: renderField(formatFieldName(name), input, helpText) };
  });
  const handleSubmit = createActionHandler(errorElement, async (form) => {
    try {
      const fieldValues = Object.fromEntries(optionControls.map(({ name, input }) => [name, input.value.trim()]));
      const model = await uploadWithProgress(form, "model", filePicker.getFiles(), fieldValues);
      if (!signal.aborted) navigateTo(`models/${model.id}`);
    } catch (error) {
      showFieldError(
        (optionControls.find(({ name }) => error.message.startsWith(name)) ?? filePicker).field,
        error.message,
      );
    }
  });
  return createElement(
    "form",
    { onsubmit: handleSubmit },
    filePicker.field,
    renderDisclosure(
      "What the file does not say",
      optionControls.map(({ field }) => field),
    ),
    createElement("button", "Upload model"),
    errorElement,
  );
}

export async function renderModelView({ id }) {
  const [model, errorElement] = [await api.getResource(id), renderErrorMessage()];
  const categoriesByFeature = new Map(Object.entries(model.categories));
  const rows = model.features.map((name) =>
    createElement(
      "tr",
      createElement("th", { scope: "row" }, name),
      createElement("td", formatOptionValue(categoriesByFeature.get(name))),
    ),
  );
  return [
    renderHeading(
      model.file,
      `Model, uploaded ${formatTimestamp(model.created_at)}`,
      renderDeleteButton(model, errorElement),
      createElement("a.button", { href: `#/new?model=${id}` }, "Explain this model"),
    ),
    errorElement,
    renderCard(
      null,
      renderSummaryList([
        ["Task", model.task],
        ["Objective", model.objective],
        ["Features", model.features.length],
        ...(model.classes ? [["Classes", formatOptionValue(model.classes)]] : []),
      ]),
      renderBulletList(model.notes),
    ),
    renderCard(
      "The columns that it needs",
      renderTable("Features", ["Feature", "Categories"], createElement("tbody", rows)),
    ),
  ];
}
