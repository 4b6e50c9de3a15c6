// This module provides DOM helpers. Strings are inserted only as text nodes, so user input is never parsed as HTML.

/**
 * Create an element, as in createElement("p.note", {title}, "text", child). Attributes that start with `on` become
 * event listeners. Values that are false, null or undefined are omitted.
 */
export function createElement(selector, ...contents) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  const attributes = contents[0]?.constructor === Object ? contents.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, contents);
}

const isPresent = (value) => value !== false && value !== null && value !== undefined;

export function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (isPresent(child)) element.append(child);
  return element;
}

export const renderHeading = (title, subtitle, ...actions) =>
  createElement(
    "div.heading",
    createElement("div", createElement("h1", { tabindex: -1 }, title), subtitle && createElement("p.muted", subtitle)),
    createElement("div.actions", actions),
  );

export const renderCard = (title, ...content) =>
  createElement("section.card", title && createElement("h2", title), content);
export const renderDisclosure = (title, ...content) =>
  createElement("details", createElement("summary", title), createElement("div.disclosure-content", content));
export const renderBulletList = (items) =>
  createElement(
    "ul.notes",
    items.map((item) => createElement("li", item)),
  );
export const renderErrorMessage = () => createElement("p.error", { role: "alert" });
export const renderButton = (label, onclick, attributes) =>
  createElement("button.secondary", { type: "button", onclick, ...attributes }, label);
export const renderTextInput = (attributes) =>
  createElement("input", { type: "text", autocomplete: "off", spellcheck: "false", ...attributes });

export const renderSummaryList = (entries) =>
  createElement(
    "dl.summary-list",
    entries.map(([name, value]) => createElement("div", createElement("dt", name), createElement("dd", value))),
  );

export const renderTable = (label, headers, tableBody) =>
  createElement(
    "div.scroll-container",
    { tabindex: 0, role: "region", "aria-label": label },
    createElement(
      "table",
      createElement(
        "thead",
        createElement(
          "tr",
          headers.map((header) => createElement("th", { scope: "col" }, header)),
        ),
      ),
      tableBody,
    ),
  );

/** Render a select element from the [value, label] pairs in `choices`. */
export function renderSelect(choices, selectedValue, attributes = {}) {
  const options = choices.map(([value, label]) =>
    createElement("option", { value, selected: value === selectedValue }, label),
  );
  return createElement("select", attributes, options);
}

let fieldCount = 0;

/** Wrap `control` with its label, its help text and an element for validation errors. */
export function renderField(label, control, helpText) {
  const id = `field-${++fieldCount}`;
  const errorElement = createElement("p.error", { id: `${id}-error`, role: "alert" });
  const isNativeControl = control.matches("input, select, textarea");
  control.id = id;
  control.setAttribute("aria-describedby", `${id}-help ${id}-error`);
  return createElement(
    isNativeControl ? "div.field" : "fieldset.field",
    isNativeControl ? createElement("label", { for: id }, label) : createElement("legend", label),
    control,
    errorElement,
    createElement("p.help-text", { id: `${id}-help` }, helpText),
  );
}

/** Display `message` in a field created by `renderField`, then focus its control and scroll it into view. */
export function showFieldError(fieldElement, ...message) {
  fieldElement.querySelector(":scope > .error").append(...message, " ");
  fieldElement.hidden = false;
  fieldElement.closest("details")?.setAttribute("open", "");
  const control = fieldElement.querySelector("input, select, textarea, summary");
  control?.setAttribute("aria-invalid", "true");
  control?.focus({ preventScroll: true });
  fieldElement.scrollIntoView({ block: "center" });
}

/**
 * Return an event handler that runs `action`, ignores events while it is pending, and displays exceptions in
 * `errorElement`.
 */
export function createActionHandler(errorElement, action) {
  return async (event) => {
    event.preventDefault();
    const eventTarget = event.currentTarget;
    if (eventTarget.ariaBusy) return;
    eventTarget.ariaBusy = "true";
    setChildren(errorElement);
    for (const messageElement of eventTarget.querySelectorAll(".error")) setChildren(messageElement);
    for (const control of eventTarget.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
    try {
      await action(eventTarget);
    } catch (error) {
      setChildren(errorElement, error.message);
    } finally {
      eventTarget.ariaBusy = null;
    }
  };
}

export function requestConfirmation(title, message, confirmLabel) {
  const dialog = createElement(
    "dialog",
    { "aria-label": title },
    createElement("h2", title),
    createElement("p", message),
    createElement(
      "div.actions",
      renderButton("Keep", () => dialog.close(), { autofocus: true }),
      createElement("button.danger", { onclick: () => dialog.close("yes") }, confirmLabel),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}
