// This module reads the methods and their fields from the service's OpenAPI document.

import * as api from "./api.js";
import { getMethodSortIndex } from "./labels.js";

let openApiDocument;
const loadOpenApiDocument = async () => (openApiDocument ??= await api.getOpenApiDocument());

function resolveReference(schema) {
  if (!schema.$ref) return schema;
  return { ...openApiDocument.components.schemas[schema.$ref.split("/").pop()], ...schema };
}

/** Return the fields of `schema`. Each field's `valueSchemas` lists the schemas of its non-null values. */
function extractFields(schema) {
  return Object.entries(schema.properties).map(([name, property]) => ({
    ...property,
    name,
    required: schema.required?.includes(name) ?? false,
    valueSchemas: (property.anyOf ?? [property])
      .map(resolveReference)
      .filter((valueSchema) => valueSchema.type !== "null"),
    accepts: property["x-accepts"],
    helpText: property.description?.replace(/ The id of a [^.]*\.$/, ""),
  }));
}

export async function getMethodSchemas() {
  const { schema } = (await loadOpenApiDocument()).paths["/v1/jobs"].post.requestBody.content["application/json"];
  const methods = Object.entries(schema.discriminator.mapping).map(([name, $ref]) => {
    const requestSchema = resolveReference({ $ref });
    return {
      name,
      summary: requestSchema.description,
      fields: extractFields(requestSchema).filter((field) => field.name !== "kind"),
    };
  });
  return methods.sort((left, right) => getMethodSortIndex(left.name) - getMethodSortIndex(right.name));
}

export async function getUploadFields(schemaName) {
  return extractFields((await loadOpenApiDocument()).components.schemas[schemaName]).filter(
    (field) => field.name !== "file",
  );
}
