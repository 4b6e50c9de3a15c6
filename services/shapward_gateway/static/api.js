// This module is the REST API client. The API key is stored in sessionStorage and sent only in the
// Authorization header.

const API_KEY_STORAGE_KEY = "shapward-key";
const PAGE_SIZE = 200;
const NETWORK_ERROR_MESSAGE = "The service cannot be reached. Check that it is running, and try again.";

export class ApiError extends Error {
  constructor({ detail, status = 0, type = "" }) {
    super(detail);
    this.status = status;
    this.errorType = type.split(":").pop();
  }
}

export const isSignedIn = () => sessionStorage.getItem(API_KEY_STORAGE_KEY) !== null;

export async function signIn(apiKey) {
  const invalidKeyError = new ApiError({ detail: "This key is not known. Check that all of it was copied." });
  // Accept only printable ASCII, because the key is sent in an HTTP header.
  if (!/^[!-~]+$/.test(apiKey)) throw invalidKeyError;
  await sendRequest("GET", "v1/jobs?limit=1", { apiKey }).catch((error) => {
    throw error.status === 401 ? invalidKeyError : error;
  });
  sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
}

/** Remove the API key and reload the page, which clears the tenant's data from memory. */
export function signOut() {
  sessionStorage.removeItem(API_KEY_STORAGE_KEY);
  location.reload();
}

/**
 * Send a request and resolve with the response body as a Blob. XMLHttpRequest is used because fetch does not report
 * upload progress.
 */
function sendRequest(method, url, { body, apiKey = sessionStorage.getItem(API_KEY_STORAGE_KEY), onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, url);
    request.responseType = "blob";
    request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
    if (typeof body === "string") request.setRequestHeader("Content-Type", "application/json");
    if (onProgress) {
      (body ? request.upload : request).onprogress = (event) => event.total && onProgress(event.loaded / event.total);
    }
    request.onerror = () => reject(new ApiError({ detail: NETWORK_ERROR_MESSAGE }));
    request.onload = async () => {
      if (request.status < 400) return resolve(request.response);
      if (request.status === 401 && isSignedIn()) return signOut();
      // An error response from a reverse proxy may not be RFC 9457 JSON, so provide default fields.
      const defaultProblemDetails = { status: request.status, detail: `The request was refused (${request.status}).` };
      reject(new ApiError({ ...defaultProblemDetails, ...(await parseJsonBlob(request.response).catch(() => ({}))) }));
    };
    request.send(body);
  });
}

const parseJsonBlob = async (blob) => JSON.parse(await blob.text());
const requestJson = (...requestArguments) => sendRequest(...requestArguments).then(parseJsonBlob);

/** Return the prefix of `resourceId`: "dataset", "model" or "job". */
export const getResourceType = (resourceId) => resourceId.split("_")[0];
const getResourceUrl = (resourceId) =>
  `v1/${encodeURIComponent(getResourceType(resourceId))}s/${encodeURIComponent(resourceId)}`;

export const getOpenApiDocument = () => requestJson("GET", "openapi.json");
export const listResources = (resourceType, cursor) =>
  requestJson("GET", `v1/${resourceType}s?limit=${PAGE_SIZE}${cursor ? `&after=${cursor}` : ""}`);
export const getResource = (resourceId) => requestJson("GET", getResourceUrl(resourceId));
export const getResult = (resourceId) => requestJson("GET", `${getResourceUrl(resourceId)}/result`);
export const submitJob = (jobRequest) => requestJson("POST", "v1/jobs", { body: JSON.stringify(jobRequest) });
export const cancelJob = (resourceId) => requestJson("POST", `${getResourceUrl(resourceId)}/cancel`);
export const deleteResource = (resourceId, cascade = false) =>
  sendRequest("DELETE", `${getResourceUrl(resourceId)}?cascade=${cascade}`);

export const downloadFile = (resourceId, fileName, { rowId, onProgress } = {}) =>
  sendRequest(
    "GET",
    `${getResourceUrl(resourceId)}/files/${encodeURIComponent(fileName)}${rowId ? `?${new URLSearchParams({ row: rowId })}` : ""}`,
    { onProgress },
  );

export function uploadResource(resourceType, files, fields, onProgress) {
  const body = new FormData();
  for (const file of files) body.append("file", file);
  for (const [name, value] of Object.entries(fields)) if (value) body.append(name, value);
  return requestJson("POST", `v1/${resourceType}s`, { body, onProgress });
}
