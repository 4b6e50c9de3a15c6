// This module loads, names, lists and deletes the tenant's resources: datasets, models and jobs.

import * as api from "./api.js";
import { createActionHandler, createElement, renderButton, renderErrorMessage, requestConfirmation } from "./dom.js";
import { getMethodLabel } from "./labels.js";

const RESOURCE_TYPE_LABELS = { dataset: "table", model: "model", job: "analysis" };

export const navigateTo = (route) => location.assign(`#/${route}`);

/**
 * Return the first page of each resource type as `pages`. `resourcesById` indexes those resources and the ones in
 * `requiredIds`.
 */
export async function loadResources(requiredIds = []) {
  const [datasetPage, modelPage, jobPage] = await Promise.all(
    Object.keys(RESOURCE_TYPE_LABELS).map((resourceType) => api.listResources(resourceType)),
  );
  const pages = { dataset: datasetPage, model: modelPage, job: jobPage };
  const resourcesById = new Map(
    Object.values(pages).flatMap((page) => page.items.map((resource) => [resource.id, resource])),
  );
  for (const id of requiredIds.filter((id) => !resourcesById.has(id) && pages[api.getResourceType(id)]?.next)) {
    // Ignore request errors, because the resource may have been deleted.
    await api.getResource(id).then(
      (resource) => resourcesById.set(id, resource),
      () => {},
    );
  }
  return { pages, resourcesById };
}

export function getResourceName(resource) {
  if (resource.kind) return [getMethodLabel(resource.kind), resource.options.outcome].filter(Boolean).join(" · ");
  return resource.file ?? resource.files.join(" + ");
}

export const renderResourceLink = (resource) =>
  createElement("a", { href: `#/${api.getResourceType(resource.id)}s/${resource.id}` }, getResourceName(resource));

/** Render `page` as a list, with a button that appends the next page. */
export function renderPaginatedList(page, renderRow, emptyText) {
  if (!page.items.length) return createElement("p.empty-state", emptyText);
  const [listElement, errorElement] = [
    createElement("ul.resource-list", page.items.map(renderRow)),
    renderErrorMessage(),
  ];
  const loadMoreButton = renderButton(
    "Show older",
    createActionHandler(errorElement, async () => {
      const lastId = page.items.at(-1).id;
      page = await api.listResources(api.getResourceType(lastId), lastId);
      listElement.append(...page.items.map(renderRow));
      loadMoreButton.hidden = !page.next;
    }),
    { hidden: !page.next },
  );
  return [listElement, loadMoreButton, errorElement];
}

export function renderDeleteButton(resource, errorElement) {
  const resourceType = api.getResourceType(resource.id);
  return renderButton(
    "Delete",
    createActionHandler(errorElement, async () => {
      const deleteWarning = `“${getResourceName(resource)}” will be erased from the service. This cannot be undone.`;
      if (!(await requestConfirmation(`Delete this ${RESOURCE_TYPE_LABELS[resourceType]}?`, deleteWarning, "Delete")))
        return;
      try {
        await api.deleteResource(resource.id);
      } catch (error) {
        if (error.status !== 409) throw error;
        const cascadeWarning = `This ${RESOURCE_TYPE_LABELS[resourceType]} can only be deleted together with every analysis made from it, and their results.`;
        if (!(await requestConfirmation("Analyses depend on it", cascadeWarning, "Delete them all"))) return;
        await api.deleteResource(resource.id, true);
      }
      navigateTo(resourceType === "job" ? "jobs" : "data");
    }),
  );
}
