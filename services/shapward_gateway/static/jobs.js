// This module renders step 3 of the page: the job list and the job view, which poll unfinished jobs.

import * as api from "./api.js";
import {
  createActionHandler,
  createElement,
  renderButton,
  renderCard,
  renderDisclosure,
  renderErrorMessage,
  renderHeading,
  requestConfirmation,
  setChildren,
} from "./dom.js";
import {
  getResourceName,
  loadResources,
  renderDeleteButton,
  renderPaginatedList,
  renderResourceLink,
} from "./resources.js";
import { renderResultCards } from "./result.js";
import { formatFieldName, formatOptionValue, formatTimestamp, getStatusLabel } from "./labels.js";

const POLL_INTERVAL_MS = 1000;

const isUnfinished = (job) => "cancel" in job.links;
const formatProgress = (job) => `${Math.floor(100 * job.progress)}%`;
const renderStatusBadge = (job) =>
  createElement(
    `span.badge.${job.status}`,
    getStatusLabel(job.status),
    job.status === "running" && ` ${formatProgress(job)}`,
  );

/**
 * Poll `job` and pass each response to `onUpdate` until the job finishes or `signal` is aborted. Failed requests
 * are retried, except on HTTP 404.
 */
async function pollJob(job, signal, errorElement, onUpdate) {
  while (isUnfinished(job)) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (signal.aborted) return;
    try {
      const updatedJob = await api.getResource(job.id);
      await onUpdate(updatedJob);
      job = updatedJob;
      setChildren(errorElement);
    } catch (error) {
      if (error.status === 404) return setChildren(errorElement, "An analysis has been deleted meanwhile.");
      const message = "The service is not answering. This page keeps trying, and analyses resume by themselves.";
      if (errorElement.textContent !== message) setChildren(errorElement, message);
    }
  }
}

export async function renderJobListView({ signal }) {
  const [{ pages, resourcesById }, errorElement] = [await loadResources(), renderErrorMessage()];

  function renderJobRow(job) {
    const inputNames = Object.values(job.inputs)
      .filter((id) => resourcesById.has(id))
      .map((id) => getResourceName(resourcesById.get(id)));
    const statusElement = createElement("span", renderStatusBadge(job));
    pollJob(job, signal, errorElement, (updatedJob) => setChildren(statusElement, renderStatusBadge(updatedJob)));
    return createElement(
      "li",
      createElement(
        "div",
        renderResourceLink(job),
        createElement("small", [...new Set(inputNames), formatTimestamp(job.created_at)].join(" · ")),
      ),
      statusElement,
    );
  }

  return [
    renderHeading(
      "Results",
      "Analyses keep running if you close this page.",
      createElement("a.button", { href: "#/new" }, "New analysis"),
    ),
    errorElement,
    renderCard(null, renderPaginatedList(pages.job, renderJobRow, "No analyses yet.")),
  ];
}

export async function renderJobView({ id, signal }) {
  const job = await api.getResource(id);
  const { resourcesById } = await loadResources(Object.values(job.inputs));
  const [errorElement, pollingErrorElement, contentElement, liveRegion] = [
    renderErrorMessage(),
    renderErrorMessage(),
    createElement("div"),
    createElement("p.visually-hidden", { role: "status" }),
  ];
  const [progressBar, statusElement] = [createElement("progress", { "aria-label": "Progress" }), createElement("h2")];
  const cancelButton = renderButton(
    "Cancel",
    createActionHandler(errorElement, async () => {
      if (
        await requestConfirmation("Cancel this analysis?", "The work done so far will be lost.", "Cancel the analysis")
      )
        await renderJobState(await api.cancelJob(id));
    }),
  );
  const progressCard = renderCard(
    null,
    statusElement,
    createElement("div.progress-row", progressBar, cancelButton),
    createElement("p.muted", "You can leave this page. The analysis keeps running."),
  );
  let hasEnded = false;

  async function renderJobState(updatedJob) {
    if (hasEnded) return;
    if (isUnfinished(updatedJob)) {
      setChildren(
        statusElement,
        updatedJob.status === "running" ? `Running: ${formatProgress(updatedJob)}` : "Waiting for its turn",
      );
      if (updatedJob.progress) progressBar.value = updatedJob.progress;
      if (!contentElement.contains(progressCard))
        setChildren(contentElement, progressCard, renderSettingsCard(updatedJob, resourcesById));
      return;
    }
    const result = updatedJob.status === "successful" ? await api.getResult(id) : null;
    const cards = result ? await renderResultCards(updatedJob, result) : renderUnsuccessfulCard(updatedJob);
    if (progressCard.contains(document.activeElement)) document.querySelector("h1").focus();
    setChildren(contentElement, cards, renderSettingsCard(updatedJob, resourcesById, result));
    setChildren(liveRegion, getStatusLabel(updatedJob.status));
    hasEnded = true;
  }

  await renderJobState(job);
  pollJob(job, signal, pollingErrorElement, renderJobState);
  return [
    renderHeading(
      getResourceName(job),
      `Started ${formatTimestamp(job.created_at)}`,
      renderDeleteButton(job, errorElement),
      createElement("a.button.secondary", { href: `#/new?like=${id}` }, "Change and run again"),
    ),
    errorElement,
    pollingErrorElement,
    liveRegion,
    contentElement,
  ];
}

const renderUnsuccessfulCard = (job) =>
  job.error
    ? createElement(
        "section.card.failed",
        createElement("h2", "The analysis failed"),
        createElement("p", job.error.detail),
      )
    : renderCard("Cancelled", createElement("p.muted", "The analysis was stopped, and has no result."));

function renderSettingsCard(job, resourcesById, result) {
  const inputRows = Object.entries(job.inputs).map(([name, id]) => [
    name,
    resourcesById.has(id) ? renderResourceLink(resourcesById.get(id)) : "deleted",
  ]);
  const optionRows = Object.entries({ ...job.options, ...result?.options }).map(([name, value]) => [
    name,
    formatOptionValue(value),
  ]);
  const rows = [...inputRows, ...optionRows, ["id", job.id]].filter(([, value]) => value !== "–");
  return renderCard(
    null,
    renderDisclosure(
      "Inputs and settings",
      createElement(
        "dl.settings",
        rows.map(([name, value]) => [createElement("dt", formatFieldName(name)), createElement("dd", value)]),
      ),
    ),
  );
}
