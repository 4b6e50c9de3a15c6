// This module provides controls that select dataset columns. A control is {element, readValue}, and `readValue`
// returns undefined if the field is unset.

import { createElement, renderButton, renderSelect, renderTextInput, setChildren } from "./dom.js";
import { formatCount } from "./labels.js";

const MAX_SUMMARY_COLUMNS = 4;

export function createColumnSelect(columnNames, initialValue, emptyLabel, attributes) {
  const element = renderSelect(
    [["", emptyLabel], ...columnNames.map((name) => [name, name])],
    initialValue,
    attributes,
  );
  return { element, readValue: () => element.value || undefined };
}

/** Create a collapsible checkbox list. `readValue` returns the column names in selection order. */
export function createColumnMultiSelect(columnNames, initialValue, emptyLabel) {
  const availableColumns = new Set(columnNames);
  const selectedColumns = new Set((initialValue ?? []).filter((name) => availableColumns.has(name)));
  const [summaryElement, checkboxList] = [createElement("summary"), createElement("div.checkbox-list")];
  const searchInput = renderTextInput({
    type: "search",
    placeholder: "Find columns",
    "aria-label": "Find columns",
    oninput: renderCheckboxes,
    // Prevent the Enter key from submitting the enclosing form.
    onkeydown: (event) => event.key === "Enter" && event.preventDefault(),
  });
  const getMatchingColumns = () =>
    columnNames.filter((name) => name.toLowerCase().includes(searchInput.value.toLowerCase()));

  function updateSelection(changedColumns, isSelected) {
    for (const name of changedColumns) selectedColumns[isSelected ? "add" : "delete"](name);
    const summaryText = [...selectedColumns].slice(0, MAX_SUMMARY_COLUMNS).join(", ");
    setChildren(
      summaryElement,
      selectedColumns.size > MAX_SUMMARY_COLUMNS
        ? `${formatCount(selectedColumns.size, "column")}: ${summaryText} …`
        : summaryText || emptyLabel,
    );
  }

  function renderCheckboxes() {
    const checkboxes = getMatchingColumns().map((name) =>
      createElement(
        "label",
        createElement("input", {
          type: "checkbox",
          checked: selectedColumns.has(name),
          onchange: (event) => updateSelection([name], event.target.checked),
        }),
        createElement("span", name),
      ),
    );
    setChildren(
      checkboxList,
      checkboxes.length
        ? checkboxes
        : createElement("p.muted", columnNames.length ? "No column matches." : "Choose a table first."),
    );
  }

  const createBulkSelectHandler = (isSelected) => () => {
    updateSelection(getMatchingColumns(), isSelected);
    renderCheckboxes();
  };
  updateSelection([]);
  const toolbar = createElement(
    "div.toolbar",
    searchInput,
    renderButton("Tick all shown", createBulkSelectHandler(true)),
    renderButton("Untick all shown", createBulkSelectHandler(false)),
  );
  return {
    element: createElement("details.picker", { ontoggle: renderCheckboxes }, summaryElement, toolbar, checkboxList),
    readValue: () => (selectedColumns.size ? [...selectedColumns] : undefined),
  };
}

/** Create an editor for key-value pairs. `createEntry(key, value)` must return {elements, readKey, readValue}. */
function createMappingEditor(initialValue, entryLabel, createEntry) {
  const [entries, listElement] = [new Set(), createElement("div")];
  const addButton = renderButton(`Add a ${entryLabel}`, () => addEntry().querySelector("input, select").focus());

  function addEntry(key, value) {
    const entry = createEntry(key, value);
    const row = createElement(
      "div.mapping-entry",
      entry.elements,
      renderButton("Remove", () => {
        entries.delete(entry);
        row.remove();
        addButton.focus();
      }),
    );
    entries.add(entry);
    return listElement.appendChild(row);
  }

  function readValue() {
    const pairs = [...entries]
      .map((entry) => [entry.readKey(), entry.readValue()])
      .filter(([key, value]) => key || value);
    if (pairs.some(([key, value]) => !key || !value))
      throw new Error(`A ${entryLabel} is only half filled in. Complete it or remove it.`);
    const duplicatePair = pairs.find(([key], index) => pairs.findIndex(([otherKey]) => otherKey === key) < index);
    if (duplicatePair) throw new Error(`“${duplicatePair[0]}” is listed twice.`);
    return pairs.length ? Object.fromEntries(pairs) : undefined;
  }

  for (const pair of Object.entries(initialValue ?? {})) addEntry(...pair);
  return { element: createElement("div", listElement, addButton), readValue };
}

/** Create an editor that maps column names to strings, such as units. */
export const createColumnTextEditor = (columnNames, initialValue) =>
  createMappingEditor(initialValue, "column", (key, value) => {
    const columnControl = createColumnSelect(columnNames, key, "Choose…", { "aria-label": "Column" });
    const textInput = renderTextInput({ value, "aria-label": "Text" });
    return {
      elements: [columnControl.element, textInput],
      readKey: columnControl.readValue,
      readValue: () => textInput.value.trim(),
    };
  });

const createNamedGroupsEditor = (columnNames, initialValue) =>
  createMappingEditor(initialValue ?? { "": [] }, "group", (key, value) => {
    const nameInput = renderTextInput({ value: key, placeholder: "Group name", "aria-label": "Group name" });
    const membersControl = createColumnMultiSelect(columnNames, value, "Choose its columns");
    return {
      elements: [nameInput, membersControl.element],
      readKey: () => nameInput.value.trim(),
      readValue: membersControl.readValue,
    };
  });

export function createGroupsEditor(valueSchemas, columnNames, initialValue, emptyLabel) {
  const mode = { number: "clusters", object: "custom" }[typeof initialValue] ?? initialValue;
  const customGroupsEditor = createNamedGroupsEditor(columnNames, mode === "custom" ? initialValue : undefined);
  const clusterCountInput = renderTextInput({ inputmode: "numeric", value: mode === "clusters" ? initialValue : 5 });
  const clusterCountField = createElement("label.inline-field", "Number of clusters", clusterCountInput);
  const presetNames = valueSchemas.flatMap((valueSchema) => valueSchema.enum ?? valueSchema.const ?? []);
  const modeSelect = renderSelect(
    [
      ["", emptyLabel],
      ["custom", "My own groups"],
      ...(valueSchemas.some((valueSchema) => valueSchema.type === "integer")
        ? [["clusters", "Clusters of correlated features"]]
        : []),
      ...presetNames.map((presetName) => [presetName, presetName.replace(/^brain-(\d+)$/, "Brain regions, $1 groups")]),
    ],
    mode,
    { "aria-label": "Groups", onchange: updateVisibility },
  );

  function updateVisibility() {
    customGroupsEditor.element.hidden = modeSelect.value !== "custom";
    clusterCountField.hidden = modeSelect.value !== "clusters";
  }

  function readValue() {
    if (modeSelect.value === "custom") return customGroupsEditor.readValue();
    if (modeSelect.value !== "clusters") return modeSelect.value || undefined;
    if (!/^\s*[1-9]\d*\s*$/.test(clusterCountInput.value))
      throw new Error("The number of clusters must be a whole number, 1 or more.");
    return Number(clusterCountInput.value);
  }

  updateVisibility();
  return { element: createElement("div.stack", modeSelect, customGroupsEditor.element, clusterCountField), readValue };
}

export function createCategoryPicker(categories, initialValue) {
  const initialCategories = [initialValue ?? []].flat().map(String);
  const checkboxes = categories.map((value) =>
    createElement("input", { type: "checkbox", value, checked: initialCategories.includes(value) }),
  );
  return {
    element: createElement(
      "div.checkbox-list",
      checkboxes.map((checkbox) => createElement("label", checkbox, createElement("span", checkbox.value))),
    ),
    readValue() {
      const selectedCategories = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value);
      return selectedCategories.length ? selectedCategories : undefined;
    },
  };
}
