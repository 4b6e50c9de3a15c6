// This module creates the form control for a field's JSON schema. A control is {element, readValue}, and
// `readValue` returns undefined if the field is unset.

import { getResourceType } from "./api.js";
import { createElement, renderSelect, renderTextInput } from "./dom.js";
import { getResourceName } from "./resources.js";
import {
  createCategoryPicker,
  createColumnMultiSelect,
  createColumnSelect,
  createColumnTextEditor,
  createGroupsEditor,
} from "./pickers.js";
import { formatTimestamp, getChoiceLabel, parseCommaList } from "./labels.js";

// The values of these fields are column names. Other fields declare this with "format": "column".
const COLUMN_FIELD_NAMES = [
  "outcome",
  "by",
  "id_column",
  "subject_column",
  "features",
  "exclude",
  "confounders",
  "split_by",
  "stratify",
  "split_column",
  "labels",
  "units",
];
// Map each input to the methods whose results it accepts. An unlisted input accepts every method.
const SOURCE_METHODS_BY_INPUT = {
  model: ["train", "study"],
  values: ["shapley", "interactions"],
  tensor: ["interactions"],
};
// Map each optional input to the label of its empty option.
const EMPTY_INPUT_LABELS = { model: "None: train one", data: "The earlier result's" };

export const isColumnField = (field) => COLUMN_FIELD_NAMES.includes(field.name) || field.format === "column";

export function isValidInput(resource, field) {
  if (!field.accepts.includes(getResourceType(resource.id))) return false;
  if (!resource.kind) return true;
  // A job that received a pretrained model as input does not produce a model.
  if (field.name === "model" && resource.inputs.model) return false;
  return resource.status === "successful" && (SOURCE_METHODS_BY_INPUT[field.name]?.includes(resource.kind) ?? true);
}

/**
 * Create the control for `field`. `columnNames` belong to the selected dataset, and `categories` to its outcome
 * column.
 */
export function createControl(field, initialValue, { methodName, resourcesById, columnNames, categories }) {
  const schemaTypes = field.valueSchemas.map((valueSchema) => valueSchema.type);
  const [valueSchema] = field.valueSchemas;
  const emptyLabel = field.required ? "Choose…" : "Default";
  if (field.accepts) return createResourceSelect(field, initialValue, resourcesById);
  if (field.name === "groups") {
    return createGroupsEditor(
      field.valueSchemas,
      columnNames,
      initialValue,
      methodName === "study" ? "Automatic" : "None: each feature alone",
    );
  }
  if (field.name === "positive" && categories) return createCategoryPicker(categories, initialValue);
  if (field.name === "subject_column")
    return createColumnSelect([...new Set([...columnNames, "none"])], initialValue, "Not set");
  if (isColumnField(field)) {
    if (schemaTypes.includes("array"))
      return createColumnMultiSelect(columnNames, initialValue, field.default?.length === 0 ? "None" : emptyLabel);
    if (schemaTypes.includes("object")) return createColumnTextEditor(columnNames, initialValue);
    return createColumnSelect(columnNames, initialValue, field.required ? emptyLabel : "Not set");
  }
  if (schemaTypes.length === 1 && valueSchema.enum)
    return createEnumSelect(field, valueSchema.enum, initialValue, emptyLabel);
  if (schemaTypes.length === 1 && valueSchema.type === "boolean")
    return createEnumSelect(field, [true, false], initialValue, emptyLabel);
  return createTextControl(field, schemaTypes, initialValue);
}

function createResourceSelect(field, initialValue, resourcesById) {
  const validResources = [...resourcesById.values()].filter((resource) => isValidInput(resource, field));
  const preferredResources = validResources.filter(
    (resource) => getResourceType(resource.id) === field.accepts[0] || field.name === "model",
  );
  const otherResources = validResources.filter((resource) => !preferredResources.includes(resource));
  const formatSourceDataset = (resource) =>
    resourcesById.has(resource.inputs?.data) ? ` from ${getResourceName(resourcesById.get(resource.inputs.data))}` : "";
  const choices = [...preferredResources, ...otherResources].map((resource) => [
    resource.id,
    `${getResourceName(resource)}${formatSourceDataset(resource)} (${formatTimestamp(resource.created_at)})`,
  ]);
  const requiredPlaceholder = validResources.length ? "Choose…" : "None yet: upload one under Data";
  const emptyLabel = field.required ? requiredPlaceholder : (EMPTY_INPUT_LABELS[field.name] ?? "Default");
  const element = renderSelect(
    [["", emptyLabel], ...choices],
    initialValue ?? (field.required ? preferredResources[0]?.id : undefined),
  );
  return { element, readValue: () => element.value || undefined };
}

function createEnumSelect(field, enumValues, initialValue, emptyLabel) {
  const choices = enumValues.map((value, index) => [index, getChoiceLabel(field, value)]);
  const element = renderSelect(
    enumValues.includes(field.default) ? choices : [["", emptyLabel], ...choices],
    enumValues.indexOf(enumValues.includes(initialValue) ? initialValue : field.default),
  );
  return {
    element,
    readValue: () =>
      element.value === "" || enumValues[element.value] === field.default ? undefined : enumValues[element.value],
  };
}

function createTextControl(field, schemaTypes, initialValue) {
  const isList = schemaTypes.includes("array");
  const isJson = schemaTypes.includes("object");
  const formatInputValue = (value) =>
    isJson && typeof value === "object" ? JSON.stringify(value) : [value].flat().join(", ");
  const attributes = {
    placeholder:
      field.default !== undefined && field.default !== null
        ? formatInputValue(field.default)
        : isList && "One value, or several with commas",
  };
  const element = isJson
    ? createElement("textarea", { rows: 2, spellcheck: "false", ...attributes })
    : renderTextInput(attributes);
  element.value = initialValue === undefined || initialValue === null ? "" : formatInputValue(initialValue);
  const scalarSchemas = field.valueSchemas.flatMap(
    (valueSchema) => valueSchema.items?.anyOf ?? valueSchema.items ?? valueSchema,
  );
  const isNumeric = (valueSchema) => ["number", "integer"].includes(valueSchema.type);

  function parseScalar(text) {
    const parsedNumber = Number(text);
    if (Number.isNaN(parsedNumber) && scalarSchemas.every(isNumeric))
      throw new Error(`“${text}” is not a number. Write it like 1200 or 0.05.`);
    // Send numbers above MAX_SAFE_INTEGER, such as large seeds, as strings to avoid rounding. The API parses them.
    return scalarSchemas.some(isNumeric) && Math.abs(parsedNumber) <= Number.MAX_SAFE_INTEGER ? parsedNumber : text;
  }

  function readValue() {
    const text = element.value.trim();
    if (!text) return undefined;
    if (isJson && /^[[{]/.test(text)) {
      try {
        return JSON.parse(text);
      } catch {
        throw new Error("This is not valid JSON. Check its quotes and brackets.");
      }
    }
    return isList && (schemaTypes.length === 1 || text.includes(","))
      ? parseCommaList(text).map(parseScalar)
      : parseScalar(text);
  }

  return { element, readValue };
}
