// This module renders step 2 of the page: the form that submits a job.

import * as api from "./api.js";
import { createControl, isColumnField, isValidInput } from "./controls.js";
import {
  createActionHandler,
  createElement,
  renderCard,
  renderDisclosure,
  renderErrorMessage,
  renderField,
  renderHeading,
  setChildren,
  showFieldError,
} from "./dom.js";
import { loadResources, navigateTo } from "./resources.js";
import { getMethodSchemas } from "./schema.js";
import { formatFieldName, getHelpText, getMethodDescription, getMethodLabel } from "./labels.js";

// These fields are displayed first, in this order. Other optional fields are in a collapsed section.
const PRIMARY_FIELD_NAMES = [
  "values",
  "tensor",
  "data",
  "outcome",
  "positive",
  "model",
  "rows",
  "features",
  "confounders",
  "groups",
  "method",
];
// A job that takes a previous result as input inherits these options from that result.
const INHERITED_FIELD_NAMES = ["features", "groups"];
const PRIMARY_METHOD_COUNT = 3;

export async function renderAnalysisView({ query, signal }) {
  const previousJob = query.has("like") ? await api.getResource(query.get("like")) : null;
  const inputs = previousJob?.inputs ?? Object.fromEntries([...query].filter(([name]) => name !== "kind"));
  const [methods, { resourcesById }] = await Promise.all([getMethodSchemas(), loadResources(Object.values(inputs))]);
  const requestedMethodName = previousJob?.kind ?? query.get("kind") ?? (inputs.model && "shapley");
  const initialMethod = methods.find((method) => method.name === requestedMethodName) ?? methods[0];
  const formContainer = createElement("div");
  let form;

  function showForm(method, initialValues) {
    form = createJobForm(method, initialValues, resourcesById, signal);
    setChildren(formContainer, form.element);
  }

  const tiles = methods.map((method) =>
    createElement(
      "label.tile",
      createElement("input", {
        type: "radio",
        name: "kind",
        checked: method === initialMethod,
        onchange: () => showForm(method, form.getTransferableValues(method)),
      }),
      createElement(
        "span",
        createElement("strong", getMethodLabel(method.name)),
        createElement("small", getMethodDescription(method.name) ?? method.summary),
      ),
    ),
  );
  const otherMethodsSection = renderDisclosure(
    "Other analyses",
    createElement("div.tiles", tiles.slice(PRIMARY_METHOD_COUNT)),
  );
  otherMethodsSection.open = methods.indexOf(initialMethod) >= PRIMARY_METHOD_COUNT;
  showForm(initialMethod, { ...previousJob?.options, ...inputs });
  return [
    renderHeading("New analysis"),
    renderCard(
      null,
      createElement(
        "fieldset",
        createElement("legend", createElement("h2", "What do you want to find out?")),
        createElement("div.tiles", tiles.slice(0, PRIMARY_METHOD_COUNT)),
        otherMethodsSection,
      ),
    ),
    formContainer,
  ];
}

function createJobForm(method, initialValues, resourcesById, signal) {
  const hasResultInput = method.fields.some((field) => ["values", "tensor"].includes(field.name));
  const isPrimaryField = ({ name, required }) =>
    required || (PRIMARY_FIELD_NAMES.includes(name) && !(hasResultInput && INHERITED_FIELD_NAMES.includes(name)));
  const getSortIndex = ({ name }) =>
    PRIMARY_FIELD_NAMES.includes(name) ? PRIMARY_FIELD_NAMES.indexOf(name) : PRIMARY_FIELD_NAMES.length;
  const primaryFields = method.fields
    .filter(isPrimaryField)
    .sort((left, right) => getSortIndex(left) - getSortIndex(right));
  const advancedFields = method.fields
    .filter((field) => !isPrimaryField(field))
    .sort((left, right) => Boolean(right.accepts) - Boolean(left.accepts));
  const fieldStates = new Map([...primaryFields, ...advancedFields].map((field) => [field.name, { field }]));
  const errorElement = renderErrorMessage();

  function tryReadField(name) {
    try {
      return fieldStates.get(name)?.control?.readValue();
    } catch {
      return undefined;
    }
  }

  function getSelectedDataset() {
    const sourceJob = resourcesById.get(tryReadField("values") ?? tryReadField("tensor"));
    return resourcesById.get(tryReadField("data") ?? sourceJob?.inputs?.data);
  }

  function renderFormField(fieldState, value) {
    const isRowsRequired = fieldState.field.name === "rows" && !isInapplicable("rows");
    const field = { ...fieldState.field, required: fieldState.field.required || isRowsRequired };
    const columns = getSelectedDataset()?.columns ?? [];
    const outcomeColumn = columns.find((column) => column.name === tryReadField("outcome"));
    const columnNames = columns.map((column) => column.name);
    fieldState.control = createControl(field, value ?? undefined, {
      methodName: method.name,
      resourcesById,
      columnNames,
      categories: outcomeColumn?.levels,
    });
    const isOptional = isPrimaryField(field) && !field.required && typeof field.default !== "string";
    const label = [formatFieldName(field.name), isOptional && createElement("span.optional", " optional")];
    const element = renderField(label, fieldState.control.element, getHelpText(field));
    element.hidden = !field.required && value === undefined && isInapplicable(field.name, outcomeColumn);
    element.addEventListener("change", () => refreshDependentFields(field));
    fieldState.element?.replaceWith(element);
    Object.assign(fieldState, { element, required: field.required });
  }

  /**
   * Return whether field `name` does not apply. `positive` requires a non-numeric outcome. `rows` requires an
   * uploaded model or, for a method without a model input, an outcome.
   */
  function isInapplicable(name, outcomeColumn) {
    if (name === "positive") return !outcomeColumn || outcomeColumn.type === "number";
    return (
      name === "rows" &&
      !(fieldStates.has("model") ? resourcesById.get(tryReadField("model"))?.file : tryReadField("outcome"))
    );
  }

  function refreshDependentFields(changedField) {
    const isDatasetChange = ["data", "values", "tensor"].includes(changedField.name);
    // Reset `data` when the input result changes, because that result may refer to a different dataset.
    if (isDatasetChange && resourcesById.get(tryReadField(changedField.name))?.kind && fieldStates.has("data"))
      renderFormField(fieldStates.get("data"), undefined);
    for (const [name, fieldState] of fieldStates) {
      if (name === "positive" && (isDatasetChange || changedField.name === "outcome"))
        renderFormField(fieldState, isDatasetChange ? tryReadField(name) : undefined);
      else if (name === "rows" && (isDatasetChange || ["model", "outcome"].includes(changedField.name)))
        renderFormField(fieldState, isInapplicable(name) ? undefined : tryReadField(name));
      else if (isDatasetChange && (isColumnField(fieldState.field) || name === "groups"))
        renderFormField(fieldState, tryReadField(name));
    }
  }

  /** Return the job request body, or display the validation errors and return null. */
  function readRequestBody() {
    const requestBody = { kind: method.name };
    let isComplete = true;
    // Iterate in reverse order so that the first invalid field receives the focus last.
    for (const { field, control, element, required } of [...fieldStates.values()].reverse()) {
      try {
        requestBody[field.name] = control.readValue();
        if (required && requestBody[field.name] === undefined) throw new Error("This is needed.");
      } catch (error) {
        showFieldError(element, error.message);
        isComplete = false;
      }
    }
    return isComplete ? requestBody : null;
  }

  function showSubmitError(error) {
    const dataset = getSelectedDataset();
    if (dataset && error.message.includes("missing_codes=")) {
      const errorSummary = error.message.split(" To treat it as missing,")[0];
      return showFieldError(
        fieldStates.get("data").element,
        errorSummary,
        " ",
        createElement("a", { href: `#/datasets/${dataset.id}` }, "Settle the table's codes"),
      );
    }
    for (const [name, message] of mapErrorToFields(error, method.name, [...fieldStates.keys()]).reverse()) {
      if (fieldStates.has(name)) showFieldError(fieldStates.get(name).element, message);
      else errorElement.append(message, " ");
    }
  }

  const handleSubmit = createActionHandler(errorElement, async () => {
    const requestBody = readRequestBody();
    const job = requestBody && (await api.submitJob(requestBody).catch(showSubmitError));
    if (job && !signal.aborted) navigateTo(`jobs/${job.id}`);
  });

  for (const [name, fieldState] of fieldStates) renderFormField(fieldState, initialValues[name]);
  const getFieldElements = (fields) => fields.map(({ name }) => fieldStates.get(name).element);
  const advancedSection = renderDisclosure(
    "More options",
    createElement("div.advanced-fields", getFieldElements(advancedFields)),
  );
  advancedSection.open = advancedFields.some(({ name }) => tryReadField(name) !== undefined);
  return {
    element: renderCard(
      getMethodLabel(method.name),
      createElement(
        "form",
        { onsubmit: handleSubmit },
        createElement("div.primary-fields", getFieldElements(primaryFields)),
        advancedFields.length > 0 && advancedSection,
        createElement("button", "Start"),
        createElement("span.busy-indicator", "Checking the inputs…"),
        errorElement,
      ),
    ),
    /**
     * Return the initial values for the form of `targetMethod`. Its optional resource inputs are omitted, because
     * setting one changes what the method computes.
     */
    getTransferableValues: (targetMethod) =>
      Object.fromEntries(
        targetMethod.fields
          .filter(
            ({ name, accepts, required }) =>
              primaryFields.some((field) => field.name === name) && (required || !accepts),
          )
          .map(({ name }) => [name, tryReadField(name)]),
      ),
  };
}

/**
 * Return [field name, message] pairs for an API error. The field is identified by a "field: " prefix, by a field
 * name in the message, or by the error type.
 */
function mapErrorToFields(error, methodName, fieldNames) {
  const fieldPrefixPattern = new RegExp(`(?:^|; )(?:${methodName}\\.)?(${fieldNames.join("|")})(?:\\.[^ :]*)?: `);
  const [leadingText, ...segments] = error.message.split(fieldPrefixPattern);
  if (!leadingText)
    return segments.flatMap((name, index) =>
      index % 2 ? [] : [[name, segments[index + 1].replace(/^Value error, /, "")]],
    );
  const message = error.message.replace(/^\w+: Value error, (.)/, (_, firstLetter) => firstLetter.toUpperCase());
  // Ignore quoted substrings: they are user-supplied values, not field names.
  const tokens =
    message
      .replace(/(?<!\w)'[^']*'/g, "")
      .toLowerCase()
      .match(/\w+/g) ?? [];
  const mentionedFields = tokens
    .map((token) => (fieldNames.includes(`${token}s`) ? `${token}s` : token))
    .filter((token) => fieldNames.includes(token));
  const specificFields = mentionedFields.filter(
    (token) => !["data", "model", "values", "features", "rows", "by", "output"].includes(token),
  );
  const fallbackField = { TableError: "data", ModelError: "model" }[error.errorType];
  const backtickedField = fieldNames.find((name) => message.includes(`\`${name}\``));
  return [
    [
      backtickedField ?? specificFields.find((token) => token === "positive") ?? specificFields[0] ?? fallbackField,
      message,
    ],
  ];
}

/** Render a link to each method that accepts the result of `job` as a required input. */
export async function renderFollowUpLinks(job) {
  return (await getMethodSchemas()).flatMap((method) => {
    const field = method.fields.find(
      (candidateField) => candidateField.accepts && candidateField.required && isValidInput(job, candidateField),
    );
    if (!field) return [];
    const query = new URLSearchParams({ kind: method.name, [field.name]: job.id });
    if (field.name === "model" && job.inputs.data) query.set("data", job.inputs.data);
    return createElement("a.button.secondary", { href: `#/new?${query}` }, getMethodLabel(method.name));
  });
}
