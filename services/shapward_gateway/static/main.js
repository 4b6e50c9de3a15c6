// This module is the entry point. It renders the sign-in form and routes the URL fragment to a view.

import { renderAnalysisView } from "./analysis.js";
import * as api from "./api.js";
import {
  createActionHandler,
  createElement,
  renderButton,
  renderCard,
  renderErrorMessage,
  renderField,
  renderHeading,
  setChildren,
  showFieldError,
} from "./dom.js";
import { renderJobListView, renderJobView } from "./jobs.js";
import { renderReportView } from "./report.js";
import { renderDatasetView } from "./table.js";
import { renderDataView, renderModelView } from "./uploads.js";

// Map the first path segment to [navigation tab, view without an id, view with an id].
const ROUTES = new Map([
  ["data", ["data", renderDataView]],
  ["datasets", ["data", renderDataView, renderDatasetView]],
  ["models", ["data", renderDataView, renderModelView]],
  ["new", ["new", renderAnalysisView]],
  ["jobs", ["jobs", renderJobListView, renderJobView]],
  ["reports", ["jobs", renderJobListView, renderReportView]],
]);

const [mainElement, navElement, signOutButton] = ["main", "nav", "#sign-out"].map((selector) =>
  document.querySelector(selector),
);
let navigationController = new AbortController();

function renderSignInView() {
  const apiKeyInput = createElement("input", { type: "password", autocomplete: "off" });
  const field = renderField(
    "Key",
    apiKeyInput,
    "Ask whoever runs this service. Its first start prints where the key is. The key is forgotten when you close this tab.",
  );
  const errorElement = renderErrorMessage();
  const handleSubmit = createActionHandler(errorElement, () =>
    api.signIn(apiKeyInput.value.trim()).then(renderCurrentRoute, (error) => showFieldError(field, error.message)),
  );
  return createElement(
    "div.sign-in-panel",
    renderHeading("Sign in", "Find out what drives a clinical model's predictions."),
    renderCard(
      null,
      createElement("form", { onsubmit: handleSubmit }, field, createElement("button", "Sign in"), errorElement),
    ),
  );
}

async function renderCurrentRoute() {
  navigationController.abort();
  const { signal } = (navigationController = new AbortController());
  const [path, queryString] = location.hash.slice(2).split("?");
  const [routeName, resourceId] = path.split("/");
  const [activeTab, renderListView, renderDetailView] = ROUTES.get(routeName) ?? ROUTES.get("data");
  const renderView = api.isSignedIn() ? (resourceId && renderDetailView) || renderListView : renderSignInView;
  navElement.hidden = signOutButton.hidden = !api.isSignedIn();
  for (const tabLink of navElement.children) tabLink.ariaCurrent = tabLink.hash === `#/${activeTab}` ? "page" : null;
  mainElement.inert = true;
  let content;
  try {
    content = await renderView({ id: resourceId, query: new URLSearchParams(queryString), signal });
  } catch (error) {
    content = [
      renderHeading("This cannot be shown"),
      renderCard(null, createElement("p.error", error.message), renderButton("Try again", renderCurrentRoute)),
    ];
  }
  if (signal.aborted) return;
  mainElement.inert = false;
  setChildren(mainElement, content);
  // Exclude file and column names from the title, because browsers store titles in their history.
  document.title = api.isSignedIn()
    ? `${navElement.querySelector("[aria-current]").lastChild.data} – Shapward`
    : "Shapward";
  mainElement.querySelector(renderView === renderSignInView ? "input" : "h1").focus();
  scrollTo(0, 0);
}

signOutButton.addEventListener("click", api.signOut);
addEventListener("hashchange", renderCurrentRoute);
renderCurrentRoute();
