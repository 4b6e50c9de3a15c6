// This module maps API identifiers to display labels. The label of an unlisted method or field is derived from its
// identifier.

const METHOD_LABELS = new Map([
  ["study", ["Full study", "Train a model for an outcome, explain it, and test what holds. Start here."]],
  ["train", ["Train a model", "Fit a model and measure it on rows that it has not seen."]],
  ["shapley", ["Shapley values", "What moved the model's prediction for each person."]],
  ["sage", ["Importance (SAGE)", "How much of the model's accuracy each feature supplies."]],
  ["interactions", ["Interactions", "Which features act together, as a graph."]],
  ["patterns", ["Patterns", "Earlier Shapley values, put into tested sentences."]],
  ["validity", ["Validity", "Whether each contribution tracks the observed outcome."]],
  ["lime", ["LIME", "A simple local model around each person."]],
  ["interaction_graph", ["Interaction graph", "The graph of interaction values that you already have."]],
]);

const FIELD_LABELS = new Map(
  Object.entries({
    data: "Table",
    background: "Reference table",
    values: "Shapley values",
    tensor: "Interaction values",
    positive: "Counts as a case",
    by: "Compare subgroups by",
    output: "Scale",
    output_index: "Class number",
    rows: "Was the model trained on these rows?",
    exclude: "Leave out",
    fdr: "False discovery rate",
    missing: "Number that meant missing",
    mean_abs: "Mean absolute contribution",
    player: "Feature or group",
    first: "Feature",
    second: "Acts with",
    error: "Standard error",
    best_rank: "Best rank in refits",
    worst_rank: "Worst rank in refits",
    r2: "R²",
    auc: "AUC",
  }),
);

// These texts replace OpenAPI field descriptions that only document the JSON syntax.
const HELP_TEXT_OVERRIDES = new Map([
  ["groups", "Explain related columns together, such as the measures of one organ. A column in no group stands alone."],
  ["positive", "The outcome's values that mean that the event happened. Not needed for a measurement, or for 0 and 1."],
  ["rows", "Only rows that the model has not seen can show that a finding holds."],
]);

const CHOICE_LABELS = {
  rows: { "held-out": "No: they were held out", "out-of-fold": "No: pooled from cross-validation", training: "Yes" },
};

const EVIDENCE_LABELS = { adjusted: "Holds after adjusting", associated: "Associated", model: "Model only" };
const STATUS_LABELS = {
  accepted: "Waiting",
  running: "Running",
  successful: "Done",
  failed: "Failed",
  dismissed: "Cancelled",
};

export const formatFieldName = (name) =>
  FIELD_LABELS.get(name) ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const getHelpText = (field) =>
  HELP_TEXT_OVERRIDES.get(field.name) ??
  field.helpText?.replace(/`(\w+)`/g, (_, name) => `“${formatFieldName(name)}”`).replace(/: \{column: \w+\}/, "");
export const getChoiceLabel = (field, value) => CHOICE_LABELS[field.name]?.[value] ?? formatOptionValue(value);
export const getMethodLabel = (methodName) => METHOD_LABELS.get(methodName)?.[0] ?? formatFieldName(methodName);
export const getMethodDescription = (methodName) => METHOD_LABELS.get(methodName)?.[1];
export const getMethodSortIndex = (methodName) =>
  METHOD_LABELS.has(methodName) ? [...METHOD_LABELS.keys()].indexOf(methodName) : METHOD_LABELS.size;
export const getEvidenceLabel = (evidence) => EVIDENCE_LABELS[evidence] ?? evidence;
export const getStatusLabel = (status) => STATUS_LABELS[status];

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatTimestamp = (timestamp) =>
  new Date(timestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const parseCommaList = (text) =>
  text
    .split(",")
    .map((token) => token.trim())
    .filter(Boolean);

/** Format a result value for display, with rounding. */
export function formatResultValue(value) {
  if (typeof value !== "number") return formatOptionValue(value);
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : value.toPrecision(3);
}

/** Format an option value for display, without rounding. */
export function formatOptionValue(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.map(formatOptionValue).join(", ") || "–";
  if (typeof value !== "object") return String(value);
  return (
    Object.entries(value)
      .map(([name, entryValue]) => `${name}: ${formatOptionValue(entryValue)}`)
      .join("; ") || "–"
  );
}
